"""What `pipetrain export` refuses, whatever the format."""

import shutil
import sys

import pytest

from pipetrain.checkpoints.format import write_into
from pipetrain.loading.models import open_model
from tests.export.models import export, save_own, subwords
from tests.export.test_fairseq import FIXTURES


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_earlier_export_is_replaced(toy_run, saved, tmp_path):
    folder = export(toy_run, "huggingface", tmp_path / "out")
    export(toy_run, "ctranslate2", folder)
    assert (folder / "model.bin").exists() and not (folder / "model.safetensors").exists()
    for _ in range(2):
        export(toy_run, "fairseq", tmp_path / "mine.pt")

    (folder / "notes.txt").write_text("mine")
    base = shutil.copytree(saved("t5"), tmp_path / "base")
    trained = shutil.copy(FIXTURES / "bart.pt", tmp_path)
    before = contents(tmp_path)
    assert "notes.txt" in export(toy_run, "huggingface", folder, status=2)
    assert "reads" in export(base, "huggingface", base, status=2)
    assert "exists" in export(toy_run, "fairseq", trained, status=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("kind", "flags", "reason"),
    [
        ("peft", [], "has none"),
        ("onnx", [], "invalid choice"),
        ("huggingface", ["--quantization", "int8"], "is for --format ctranslate2"),
        ("ctranslate2", ["--quantization", "int4"], "invalid choice"),
        ("huggingface", ["-s", "en", "-t", "de"], "translates de to en"),
    ],
)
def test_wrong_flags(kind, flags, reason, toy_run, tmp_path):
    assert reason in export(toy_run, kind, tmp_path / "out", *flags, status=2)
    assert not any(tmp_path.iterdir())


def test_a_users_own_layers_are_refused(toy_run, tmp_path):
    checkpoint = open_model(toy_run)
    checkpoint.config.model.factory = "mine:blocks"
    write_into(path := tmp_path / "model.safetensors", checkpoint)
    assert "mine:blocks" in export(path, "fairseq", tmp_path / "out", status=2)


def test_a_missing_extra_is_named(toy_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    assert '".[ctranslate2]"' in export(toy_run, "ctranslate2", tmp_path / "out", status=2)


def test_a_damaged_checkpoint_leaves_nothing(tmp_path):
    path = save_own(tmp_path / "model.safetensors", subwords("none"), {})
    content = bytearray(path.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    path.write_bytes(content)
    assert "checksum" in export(path, "huggingface", tmp_path / "out", status=2)
    assert list(tmp_path.iterdir()) == [path]
