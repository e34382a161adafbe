"""Exports for fairseq, against files that it wrote. benchmarks/exports.py runs the real one."""

import errno
import io
import re
from pathlib import Path

import pytest
import sentencepiece
import torch

from pipetrain.interop.fairseq.weights import is_unused
from pipetrain.interop.unpickle import unpickle
from pipetrain.loading.models import open_model
from tests.command import in_process
from tests.export.models import OWN, SOURCES, UNUSUAL, export, save_own, subwords, translate
from tests.toy import TOY

FIXTURES = Path(__file__).parents[1] / "fairseq" / "fixtures"
MODELS = [OWN["two dictionaries"][1:], OWN["bart"][1:], *(("none", o) for o in UNUSUAL.values())]


@pytest.mark.parametrize(("bpe", "options"), MODELS)
def test_it_is_read_back_unchanged(bpe, options, tmp_path):
    path = save_own(tmp_path / "model.safetensors", subwords(bpe), options)
    folder = export(path, "fairseq", tmp_path / "out")
    before, after = open_model(path), open_model(folder / "model.pt")
    assert before.weights.specs == after.weights.specs
    assert all(
        torch.equal(*(c.weights.read(k) for c in (before, after))) for k in after.weights.specs
    )
    found = translate(folder / "model.pt", SOURCES, tmp_path, folder)
    assert found == translate(path, SOURCES, tmp_path)


@pytest.mark.parametrize(
    ("name", "data"), [("pre_norm_joined", "joined"), ("unequal_untied", "separate")]
)
def test_it_has_the_tensors_that_fairseq_saved(name, data, tmp_path):
    original = FIXTURES / f"{name}.pt"
    assert "Give DATA" in export(original, "fairseq", tmp_path / "again.pt", status=2)
    found = unpickle(export(original, "fairseq", tmp_path / "again.pt", FIXTURES / data))["model"]
    # fairseq makes the others as it loads.
    expected = {
        key: tensor
        for key, tensor in unpickle(original)["model"].items()
        if not (is_unused(key) or key.endswith("_float_tensor"))
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for file in ("dict.de.txt", "dict.en.txt"):
        assert (tmp_path / file).read_bytes() == (FIXTURES / data / file).read_bytes()


def test_what_it_cannot_run_is_refused(saved, tmp_path):
    path = save_own(tmp_path / "model.safetensors", subwords("none"), {"activation_fn": "swish"})
    assert "swish" in export(path, "fairseq", tmp_path / "out.pt", status=2)
    assert "pretrained" in export(saved("bart"), "fairseq", tmp_path / "out", status=2)
    assert list(tmp_path.iterdir()) == [path]


def test_it_names_no_path(toy, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        input=toy / "train.de", model_prefix=tmp_path / "secret", vocab_size=14, minloglevel=2
    )
    flags = [flag for flag in TOY if flag not in ("--bpe", "none")]
    flags += ["--sentencepiece-model", tmp_path / "secret.model", "--optimizer", "adam"]
    in_process("train", toy, *flags, "--max-update", 1, "--save-dir", tmp_path / "run")
    folder = export(tmp_path / "run", "fairseq", tmp_path / "out")
    for file in folder.iterdir():
        assert not re.search(rb"secret|train\.de|pytest", file.read_bytes()), file
    lines = ["a b c", "h g"]
    expected = translate(tmp_path / "run", lines, tmp_path)
    assert translate(folder / "model.pt", lines, tmp_path, folder) == expected


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [(OSError(errno.ENOSPC, "No space"), 1, "No space. Make room"), (KeyboardInterrupt(), 130, "")],
)
def test_a_write_that_is_cut_short_leaves_nothing(failure, status, message, tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def write(self, content):
            if self.tell() > 5000 and not failure.__traceback__:
                raise failure
            return super().write(content)

    def failing_open(path, *args, **options):
        return Failing(path, "w") if path.suffix == ".pt" else real_open(path, *args, **options)

    path, real_open = save_own(tmp_path / "model.safetensors", subwords("none"), {}), Path.open
    monkeypatch.setattr(Path, "open", failing_open)
    shown = export(path, "fairseq", tmp_path / "out", status=status)
    assert message in shown and "Traceback" not in shown
    assert list(tmp_path.iterdir()) == [path]
