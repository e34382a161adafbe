"""Pretrained models through the command line."""

import hashlib
import json
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.command import in_process, metrics, pipetrain
from tests.pretrained.made_up import KINDS, Original, save_model
from tests.toy import history, tensors

LANGS = ["--cpu", "-s", "de", "-t", "en"]
SEARCH = ["--beam", 2, "--max-len-b", 8]
TRAIN = [*LANGS, *SEARCH, "--lr", 0.003, "--batch-size", 8, "--log-interval", 1]
SPLIT = ["--pipeline-balance", "3,4,2", "--pipeline-devices", "0,1,0", "--pipeline-chunks", 2]


def translate(model, text, *flags, status=0):
    done = in_process("translate", "--path", model, "--input", text, *flags, status=status)
    return done.stderr if status else done.stdout.splitlines()


def lines_of(path):
    return path.read_text().splitlines()


def edited(folder, copy, file="config.json", **changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


def test_a_fixed_bias_alone_leaves_every_checkpoint_whole(saved, toy, tmp_path):
    flags = ["--max-update", 1, "--save-interval-updates", 1, "--keep-interval-updates", 1]
    model = ["--finetune-from-model", saved("marian"), "--disable-validation"]
    in_process("train", toy, *TRAIN, *flags, *model, "--save-dir", tmp_path)
    assert (tmp_path / "checkpoint_1_1.safetensors").exists()
    assert not list(tmp_path.glob("frozen_*"))


@pytest.mark.parametrize("kind", KINDS)
def test_translate_evaluate_and_fine_tune_with_nothing_typed_again(kind, saved, toy, tmp_path):
    model, original = shutil.copytree(saved(kind), tmp_path / "base"), Original(kind, saved(kind))
    sources, targets = lines_of(toy / "valid.de"), lines_of(toy / "valid.en")
    expected = original.translate(sources, num_beams=2, max_new_tokens=8)
    assert translate(model, toy / "valid.de", *LANGS, *SEARCH) == expected and any(expected)
    scores = in_process(
        "evaluate", toy, "--path", model, "--split", "valid", "--json", *LANGS, *SEARCH
    )
    tokens = sum(map(len, original.tokenizer(text_target=targets)["input_ids"]))
    bits = original.loss(sources, targets).item() / tokens / 0.6931471805599453
    assert json.loads(scores.stdout)["loss"] == pytest.approx(bits, rel=1e-5)

    run = [
        "train",
        toy,
        *TRAIN,
        *SPLIT,
        "--finetune-from-model",
        model,
        "--save-dir",
        tmp_path / "run",
    ]
    in_process(*run, "--max-epoch", 1, "--eval-bleu")
    shutil.rmtree(model)  # The checkpoint has all that it needs.
    in_process(*run, "--max-epoch", 2, "--eval-bleu")
    before, first, second = metrics(tmp_path / "run", "valid")
    assert second["loss"] < first["loss"] < before["loss"]
    last = tmp_path / "run" / "checkpoint_last.safetensors"
    again = in_process("evaluate", "--path", last, "--split", "valid", "--json").stdout
    assert [json.loads(again)[k] for k in ("loss", "bleu")] == pytest.approx(
        [second["loss"], second["bleu"]]
    )


@pytest.mark.parametrize(
    ("backend", "kind"),
    [pytest.param("native", "flan-t5", marks=pytest.mark.slow), ("rpc", "nllb")],
)
@pytest.mark.slow
def test_other_backends_fine_tune_as_one_lane_does(backend, kind, saved, toy, tmp_path):
    run = [
        "train",
        toy,
        *TRAIN,
        "--finetune-from-model",
        saved(kind),
        "--max-update",
        4,
        "--eval-bleu",
    ]
    run += [
        "--dropout",
        0.2,
        "--encoder-layerdrop",
        0.4,
        "--decoder-layerdrop",
        0.4,
        "--freeze",
        "encoder.0.feed_forward",
    ]
    in_process(*run, "--pipeline-chunks", 2, "--save-dir", tmp_path / "whole")
    pipetrain(*run, *SPLIT, "--pipeline-backend", backend, "--save-dir", tmp_path / "split")
    for found, expected in zip(
        history(tmp_path / "split"), history(tmp_path / "whole"), strict=True
    ):
        assert found.pop("event") == expected.pop("event")
        assert found == pytest.approx(expected, rel=1e-4)


def test_the_saved_config_repeats_the_run_and_checkpoints_average(saved, toy, tmp_path):
    run, again, mean = tmp_path / "run", tmp_path / "again", tmp_path / "mean.safetensors"
    in_process(
        "train",
        toy,
        *TRAIN,
        "--finetune-from-model",
        saved("bart"),
        "--save-dir",
        run,
        "--max-update",
        2,
    )
    in_process("train", "--config", run / "config.yaml", "--save-dir", again)
    torch.testing.assert_close(tensors(run), tensors(again), rtol=0, atol=0)
    in_process("average", saved("bart"), run, "--output", mean)
    theirs = load_file(saved("bart") / "model.safetensors")["model.encoder.layers.0.fc1.weight"]
    key = "model/encoder.0.feed_forward.expand.weight"
    torch.testing.assert_close(load_file(mean)[key], (theirs + tensors(run)[key]) / 2)
    assert len(translate(mean, toy / "test.de")) == 12
    assert (
        "another type" in in_process("average", saved("t5"), run, "--output", mean, status=2).stderr
    )


def test_a_prefix_is_put_before_each_source_and_remembered(saved, toy, tmp_path):
    sources, text = lines_of(toy / "test.de"), toy / "test.de"
    generate = partial(Original("t5", saved("t5")).translate, num_beams=2, max_new_tokens=8)
    expected = generate([f"A b: {line}" for line in sources])
    assert expected != generate(sources)
    assert translate(saved("t5"), text, *SEARCH, "--source-prefix", "A b: ") == expected
    flags = [
        "--finetune-from-model",
        saved("t5"),
        "--save-dir",
        tmp_path / "run",
        "--max-update",
        1,
    ]
    in_process("train", toy, *TRAIN, *flags, "--lr", 0, "--source-prefix", "A b: ")
    assert translate(tmp_path / "run", text) == expected
    assert translate(tmp_path / "run", text, "--source-prefix", "") == generate(sources)

    tasks = {"translation_de_to_en": {"prefix": "A b: "}}
    model = edited(saved("t5"), tmp_path / "tasks", task_specific_params=tasks)
    assert translate(model, text, *SEARCH, *LANGS) == expected
    (tmp_path / "blank").write_text("a\n \nb\n")
    assert translate(model, tmp_path / "blank", *SEARCH, *LANGS)[1] == ""


def test_a_task_brings_its_search_into_decoding_fine_tuning_and_export(saved, toy, tmp_path):
    search = {"num_beams": 3, "early_stopping": True, "max_length": 30, "length_penalty": 2.0}
    tasks = {"translation_de_to_en": {"prefix": "A b: ", **search}}
    model = edited(saved("t5"), tmp_path / "tasks", task_specific_params=tasks)
    text, original = toy / "valid.de", Original("t5", saved("t5"))
    sources = [f"A b: {line}" for line in lines_of(text)]
    expected = original.translate(sources, **search)
    assert expected != original.translate(sources, **search | {"early_stopping": False})
    assert translate(model, text, *LANGS) == expected

    other = translate(model, text, *LANGS, "--source-prefix", "", "--max-len-b", 8)
    assert other == original.translate(lines_of(text), max_new_tokens=8)

    run, out = tmp_path / "run", tmp_path / "out"
    flags = [*LANGS, "--finetune-from-model", model, "--lr", 0, "--batch-size", 8]
    flags += ["--max-len-b", search["max_length"] - 1]  # Or the limit would follow the corpus.
    for updates in (1, 2):
        in_process("train", toy, *flags, "--save-dir", run, "--max-update", updates)
    assert translate(run, text) == expected

    in_process("export", "--path", run, "--format", "huggingface", "--output", out, "--beam", 2)
    assert translate(out, text, *LANGS) == original.translate(sources, **search | {"num_beams": 2})


@pytest.mark.parametrize(
    ("kind", "flags", "said"),
    [
        ("nllb", "-s ar -t zh", "languages: arb_Arab to zho_Hans"),
        ("nllb", "-s zh-TW -t fr --lang-codes fr=fra_Latn", "languages: zho_Hant to fra_Latn"),
        ("nllb", "-s src -t deu_Latn --lang-codes src=rus_Cyrl", "languages: rus_Cyrl to deu_Latn"),
        ("mbart-50", "-s ja -t pt", "languages: ja_XX to pt_XX"),
        ("nllb", "", "error: the model is multilingual. Name the two languages"),
        ("nllb", "-s src -t en", "src is not among its languages"),
        ("nllb", "-s de -t en --lang-codes de=deu_Latin", "Did you mean deu_Latn?"),
        ("nllb", "-s de -t en --lang-codes deu_Latn", "expected such as de=deu_Latn"),
        ("bart", "--lang-codes de=deu_Latn", "no tokens for those languages"),
        ("t5", "--fp16", "overflow in float16"),
        ("t5", "--bpe none", "brings its own tokeniser"),
    ],
)
def test_languages_are_found_and_wrong_flags_are_named(kind, flags, said, saved, toy):
    command = [
        "translate",
        "--path",
        saved(kind),
        "--input",
        toy / "test.de",
        *SEARCH,
        *flags.split(),
    ]
    assert said in in_process(*command, status=0 if said.startswith("languages") else 2).stderr


@pytest.mark.parametrize("layout", ["shards", "bin", "no prefix", "bf16", "marked config"])
def test_every_way_of_storing_the_weights(layout, saved, toy, tmp_path):
    model = shutil.copytree(saved("bart"), tmp_path / "model")
    state, oracle = load_file(model / "model.safetensors"), saved("bart")
    if layout == "shards":
        model = save_model("bart", tmp_path / "shards", max_shard_size="20KB")
        assert len(list(model.glob("*.safetensors"))) > 2
    elif layout == "bin":
        (model / "model.safetensors").unlink()
        torch.save(Original("bart", oracle).model.state_dict(), model / "pytorch_model.bin")
    elif layout == "marked config":
        text = (model / "config.json").read_text()
        (model / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    else:
        oracle = model
        if layout == "bf16":
            state = {key: tensor.bfloat16() for key, tensor in state.items()}
        else:
            state = {
                k.removeprefix("model."): t for k, t in state.items() if k.startswith("model.")
            }
        save_file(state, model / "model.safetensors", {"format": "pt"})
    expected = Original("bart", oracle).translate(
        lines_of(toy / "test.de"), num_beams=2, max_new_tokens=8
    )
    assert translate(model, toy / "test.de", *SEARCH) == expected


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"model_type": "pegasus"}, "model_type pegasus"),
        ("config.json", {"quantization_config": {"bits": 8}}, "quantization_config"),
        ("config.json", {"auto_map": {"AutoModel": "evil.Model"}}, "auto_map"),
        ("config.json", {"activation_function": "mish"}, "activation_function = mish"),
        ("config.json", {"encoder_layers": 2}, "model.encoder.layers.2"),
        ("config.json", {"decoder_ffn_dim": 7}, "fc1.weight of shape (29, 18)"),
        ("generation_config.json", {"do_sample": True}, "do_sample = True"),
        ("generation_config.json", {"guidance_scale": 1.2}, "guidance_scale = 1.2"),
        ("generation_config.json", {"bad_words_ids": [[4, 5]]}, "bad_words_ids"),
        ("generation_config.json", {"eos_token_id": [2, 5]}, "eos_token_id"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(file, changes, named, saved, toy, tmp_path):
    assert named in translate(
        edited(saved("bart"), tmp_path, file, **changes), toy / "test.de", status=2
    )


def test_no_code_in_a_model_runs(saved, toy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return shutil.os.mkdir, (str(tmp_path / "ran"),)

    remote = {"auto_map": {"AutoTokenizer": ["evil.Evil", None]}, "tokenizer_class": "Evil"}
    model = edited(saved("bart"), tmp_path / "model", "tokenizer_config.json", **remote)
    (model / "evil.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    assert "own code" in translate(model, toy / "test.de", status=2)
    model = shutil.copytree(saved("bart"), tmp_path / "pickled")
    (model / "model.safetensors").unlink()
    torch.save({"x": MakesAFolder()}, model / "pytorch_model.bin")
    assert "could run code" in translate(model, toy / "test.de", status=2)
    assert not (tmp_path / "ran").exists()


def test_contradicting_flags_prepared_data_and_a_missing_extra(saved, toy, tmp_path, monkeypatch):
    run = [*TRAIN, "--finetune-from-model", saved("bart"), "--save-dir", tmp_path / "run"]
    log = in_process("train", toy, *run, "--encoder-layers", 6, status=2).stderr
    assert "--encoder-layers is 3 there and 6 here" in log
    assert (
        "knows 64 positions"
        in in_process("train", toy, *run, "--max-source-positions", 99, status=2).stderr
    )
    in_process(
        "prepare",
        "-s",
        "de",
        "-t",
        "en",
        "--trainpref",
        toy / "train",
        "--validpref",
        toy / "valid",
        "--destdir",
        tmp_path / "ids",
    )
    assert "plain text" in in_process("train", tmp_path / "ids", *run, status=2).stderr
    assert "write hf://google/mt5-small" in translate("google/mt5-small", toy / "test.de", status=2)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[huggingface]"' in translate(saved("bart"), toy / "test.de", status=2)


def test_a_hub_gives_only_the_files_that_are_needed(saved, toy, tmp_path):
    """The hub is a server of the test's own."""
    fetched, commit = [], "0123456789" * 4

    class Hub(SimpleHTTPRequestHandler):
        def send_head(self):
            repository, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            known = repository == "/owner/model" and revision in ("v1", commit)
            self.path = f"/{name}" if known else "/nothing"
            self.code = "EntryNotFound" if known else "RepoNotFound"
            fetched.extend([name] * (self.command == "GET"))
            return super().send_head()

        def end_headers(self):
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            self.send_header("X-Error-Code", self.code)
            super().end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=saved("t5"))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {
            "no_proxy": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_CACHE": str(tmp_path),
        }
        pipetrain("plan", "--finetune-from-model", "hf://owner/model@v1", "--cpu", env=env)
        assert fetched == ["config.json", "generation_config.json"]
        command = ["translate", "--input", toy / "test.de", *SEARCH, "--path"]
        found = pipetrain(*command, "hf://owner/model@v1", env=env).stdout.splitlines()
        assert "cannot fetch" in pipetrain(*command, "hf://owner/other", env=env, status=2).stderr
        server.shutdown()
    assert found == translate(saved("t5"), toy / "test.de", *SEARCH)


def test_a_config_in_another_encoding_is_refused_with_its_line(saved, tmp_path):
    model = shutil.copytree(saved("bart"), tmp_path / "model")
    (model / "config.json").write_bytes('{\n"name": "Bär"}'.encode("latin-1"))
    refusal = in_process("translate", "--path", model, "--cpu", status=2).stderr
    assert "config.json, line 2, is not UTF-8: found byte 0xe4" in refusal
