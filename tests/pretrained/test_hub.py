"""Models and adapters on a hub that fails or changes. The hub is a server of the test's own."""

import hashlib
import json
import shutil
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

from pipetrain.errors import UserError
from pipetrain.loading.models import open_model
from tests.command import in_process
from tests.export.cards import read_card, write_front_matter
from tests.export.models import export
from tests.export.test_huggingface import fine_tuned
from tests.pretrained.made_up import Original
from tests.pretrained.test_adapters import SOURCES, T5, TARGETS, change_config, loss, save_adapter

MODEL = "hf://owner/model"
FIRST, SECOND = "a" * 40, "b" * 40


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        hub, self.headers_to_add = self.server, {}
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commits = hub.repositories.get(repository, {})
        commit = max(commits, default="") if revision == "main" else revision
        if (status := hub.failures.get(name, hub.failures.get("*"))) == "hang up":
            return None
        if status or commit not in commits:
            return self.send_error(status or 401)
        self.directory, self.path = str(commits[commit]), f"/{name}"
        etag = hashlib.sha1(f"{commit}{name}".encode()).hexdigest()
        self.headers_to_add = {"X-Repo-Commit": commit, "ETag": etag}
        if not (commits[commit] / name).is_file():
            self.headers_to_add["X-Error-Code"] = "EntryNotFound"
        return super().send_head()

    def end_headers(self):
        for name, value in self.headers_to_add.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    """Has MODEL, with a beam of 5. `failures` gives a file's name, or *, another answer."""
    model = shutil.copytree(saved("t5"), tmp_path / "published")
    search = model / "generation_config.json"
    search.write_text(json.dumps(json.loads(search.read_text()) | {"num_beams": 5}))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.failures = {"owner/model": {FIRST: model}}, {}
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def beam():
    return open_model(MODEL).config.generation.beam


@pytest.mark.parametrize("failure", [503, 403, "hang up"])
def test_only_a_404_means_that_a_file_is_absent(failure, hub, tmp_path, monkeypatch):
    hub.failures["generation_config.json"] = failure
    assert "cannot fetch generation_config.json" in loss(MODEL, tmp_path, status=2)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="generation_config"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        beam()
    hub.failures["generation_config.json"] = 404
    assert beam() == 1
    hub.failures.clear()
    assert beam() == 5


@pytest.mark.parametrize("failure", [503, "hang up", "offline"])
def test_a_cached_model_needs_no_hub(failure, hub, tmp_path, monkeypatch):
    assert beam() == 5
    hub.failures["*"] = 500 if failure == "offline" else failure
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    assert beam() == 5
    if failure != 503:  # As `hf download` leaves it.
        shutil.rmtree(tmp_path / "cache" / "models--owner--model" / ".no_exist")
        assert beam() == 5


def publish_again(hub, folder):
    """With one other number, in the last weight."""
    shutil.copytree(hub.repositories["owner/model"][FIRST], folder)
    weights = load_file(folder / "model.safetensors")
    weights["decoder.final_layer_norm.weight"][-1] += 1
    save_file(weights, folder / "model.safetensors")
    hub.repositories["owner/model"][SECOND] = folder


def test_an_adapter_on_the_hub_gets_the_revision_of_its_base(hub, saved, tmp_path):
    original = Original("t5", saved("t5"))
    adapter = save_adapter(original, tmp_path / "adapter", **T5)
    change_config(adapter, base_model_name_or_path="old-name", revision=FIRST)
    publish_again(hub, tmp_path / "second")
    hub.repositories["old-name"] = hub.repositories["owner/model"]
    hub.repositories["owner/adapter"] = {FIRST: adapter}
    expected = original.loss(SOURCES, TARGETS).item()
    assert loss("hf://owner/adapter", tmp_path) == pytest.approx(expected, rel=1e-4)


def test_an_exported_adapter_names_the_very_weights_or_carries_them(hub, toy, tmp_path):
    tasks = {"translation_de_to_en": {"prefix": "a b: ", "early_stopping": True, "num_beams": 2}}
    path = tmp_path / "published" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_specific_params": tasks}))
    flags = ["--lora-rank", 2, "--add-tokens", "none"]
    run = fine_tuned(MODEL, toy, tmp_path / "run", *flags)
    expected = pytest.approx(loss(run, tmp_path), rel=1e-6)
    named = export(run, "peft", tmp_path / "named")
    config = json.loads((named / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", FIRST)
    assert not (named / "base").exists()

    publish_again(hub, tmp_path / "second")
    assert loss(named, tmp_path) == expected
    carrying = export(run, "peft", tmp_path / "carrying")
    hub.repositories = {"owner/adapter": {FIRST: carrying}}
    assert loss("hf://owner/adapter", tmp_path) == expected
    in_process("plan", "--cpu", "--finetune-from-model", carrying, "--sentence-length", 8)


def test_a_card_has_the_licence_that_the_run_started_with(hub, toy, tmp_path):
    terms = {"license": "other", "license_name": "research-only"}
    write_front_matter(tmp_path / "published", **terms, license_link="LICENSE", base_model="a/b")
    run = fine_tuned(f"{MODEL}@{FIRST}", toy, tmp_path / "run")
    direct, _ = read_card(export(MODEL, "ctranslate2", tmp_path / "direct"))

    hub.repositories.clear()
    shutil.rmtree(tmp_path / "cache")
    fine_tuned(f"{MODEL}@{FIRST}", toy, run, "--max-update", 3)
    fields, body = read_card(export(run, "huggingface", tmp_path / "out"))
    link = f"https://huggingface.co/owner/model/blob/{FIRST}/LICENSE"
    expected = terms | {"base_model": "owner/model", "license_link": link}
    assert expected.items() <= fields.items() and expected.items() <= direct.items()
    assert "Base model: [`owner/model`]" in body and "3 updates" in body


def test_a_card_that_cannot_be_fetched_stops_nothing(hub, tmp_path):
    write_front_matter(tmp_path / "published", license="mit")
    hub.failures["README.md"] = 503
    fields, body = read_card(export(MODEL, "huggingface", tmp_path / "out"))
    assert fields["base_model"] == "owner/model" and "license" not in fields
    assert "Licence: unknown" in body


def test_an_adapters_licence_does_not_hide_its_bases(hub, saved, tmp_path):
    write_front_matter(tmp_path / "published", license="cc-by-nc-4.0")
    adapter = save_adapter(Original("t5", saved("t5")), tmp_path / "adapter", **T5)
    change_config(adapter, base_model_name_or_path="owner/model")
    hub.repositories["owner/adapter"] = {FIRST: write_front_matter(adapter, license="mit")}
    fields, body = read_card(export("hf://owner/adapter", "huggingface", tmp_path / "out"))
    assert fields["base_model"] == ["owner/adapter", "owner/model"] and "license" not in fields
    assert "`mit`" in body and "`cc-by-nc-4.0`" in body
