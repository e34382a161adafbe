"""How much of a test set `evaluate` finds in the training text."""

import json
import shutil

import pytest

from tests.command import in_process
from tests.toy import write_toy


def counts(*args):
    row = json.loads(in_process("evaluate", *args, "--json").stdout)
    return row["sources_in_training"], row["references_in_training"]


@pytest.fixture
def leaky(tmp_path):
    """A corpus whose test set has three sources and two references of its training text."""
    folder = write_toy(tmp_path / "leaky")
    for lang, leaked in [("de", 3), ("en", 2)]:
        train, test = ((folder / f"{name}.{lang}").read_text() for name in ("train", "test"))
        lines = [line.replace(" ", "  ") for line in train.splitlines()[:leaked]]
        lines += test.splitlines()[leaked:]
        (folder / f"test.{lang}").write_text("".join(f"{line}\n" for line in lines))
    return folder


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("flags", [[], ["--both-directions"]])
def test_planted_lines_are_counted(prepared, flags, leaky, toy, train, tmp_path):
    data = leaky
    if prepared:
        data, text = tmp_path / "bin", ["-s", "de", "-t", "en", "--bpe", "none"]
        text += [f"--{name}pref={leaky / name}" for name in ("train", "valid", "test")]
        in_process("prepare", *text, "--joined-dictionary", "--destdir", data)
    train("--max-update", 1, *flags, data=data)
    model = ["--path", tmp_path / "run"]
    assert counts(*model) == (3, 2)
    files = ["--input", leaky / "test.de", "--reference", leaky / "test.en"]
    printed = in_process("evaluate", *model, *files, "--sentence-scores", tmp_path / "lines").stdout
    assert "In the training text: 3 of the sources (25.0%) and 2 of the references" in printed
    lines = map(json.loads, (tmp_path / "lines").read_text().splitlines())
    assert [line["line"] for line in lines if line["source_in_training"]] == [1, 2, 3]

    alone = shutil.copy(tmp_path / "run/checkpoint_last.safetensors", tmp_path)
    assert counts(data, "--path", alone) == (3, 2)
    assert counts("--path", alone, *files) == counts(toy, "--path", alone) == (None, None)


def test_held_out_pairs_were_not_trained_on(leaky, train, tmp_path):
    for path in leaky.glob("valid.*"):
        path.unlink()
    train("--max-update", 1, data=leaky)
    assert counts("--path", tmp_path / "run", "--split", "valid") == (0, 0)


def test_the_runs_own_text_counts_and_may_be_gone(leaky, toy, train, tmp_path):
    (leaky / "train.de").write_text((toy / "test.de").read_text() * 6)
    train("--max-update", 1, data=leaky)
    assert counts(toy, "--path", tmp_path / "run") == (12, 0)
    shutil.rmtree(leaky)
    assert (
        "training text: unknown" in in_process("evaluate", toy, "--path", tmp_path / "run").stdout
    )
