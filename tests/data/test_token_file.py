"""Token ids that are rewritten while a run reads them, and more corpora than open files."""

import os
from pathlib import Path

import pytest

from pipetrain.data.corpora import token_file
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.tokenizers.dictionary import EOS
from pipetrain.errors import RunError
from pipetrain.training.updater import Updater
from tests.command import in_process
from tests.data.corpora import ids
from tests.data.test_indexed import side, write

ROWS = [[4 + row % 5] * (row % 4) + [EOS] for row in range(100)]
DAMAGE = {"emptied": lambda content: b"", "rewritten": lambda content: content[2:] + content[:2]}


@pytest.fixture
def large(monkeypatch):
    """Every file counts as large, and has several blocks."""
    monkeypatch.setattr(token_file, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(token_file, "_BLOCK_BYTES", 64)


def damage(path, kind):
    date = path.stat().st_mtime + 1
    path.write_bytes(DAMAGE[kind](path.read_bytes()))
    os.utime(path, (date, date))


def test_a_large_file_reads_as_a_small_one_however_it_is_touched_or_moved(tmp_path, large):
    sentences = Sentences(write(tmp_path / "a", ROWS), side(10))
    os.utime(tmp_path / "a.bin", (0, 0))
    (tmp_path / "a.bin").unlink()
    assert ids(sentences) == ROWS
    assert sentences.token_at(0).tolist() == [row[0] for row in ROWS]
    assert [token for block in sentences.blocks() for token in block] == [
        t for row in ROWS for t in row
    ]


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_small_file_is_named_and_its_ids_are_kept(tmp_path, kind, log):
    sentences = Sentences(write(tmp_path / "a", ROWS), side(10))
    damage(tmp_path / "a.bin", kind)
    assert ids(sentences) == ROWS and log.text.count("a.bin has changed") == 1


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_large_file_is_named_before_one_wrong_id_is_read(tmp_path, large, kind):
    sentences = Sentences(write(tmp_path / "a", ROWS), side(10))
    damage(tmp_path / "a.bin", kind)
    with pytest.raises(RunError, match=r"a\.bin changed while"):
        sentences[0]


def test_the_run_saves(train, toy, tmp_path, large, monkeypatch):
    prefixes = ["--trainpref", toy / "train", "--validpref", toy / "valid", "--bpe", "none"]
    in_process(
        "prepare",
        "-s",
        "de",
        "-t",
        "en",
        *prefixes,
        "--joined-dictionary",
        "--destdir",
        tmp_path / "bin",
    )
    path, update = tmp_path / "bin/train.de-en.en.bin", Updater.update
    monkeypatch.setattr(Updater, "update", lambda *args: (path.write_bytes(b""), update(*args))[1])
    stderr = train("--max-update", 50, "--batch-size", 2, data=tmp_path / "bin", status=1)
    assert f"error: {path} changed" in stderr
    assert list((tmp_path / "run").glob("checkpoint_last.*"))


def test_small_corpora_keep_no_file_open(tmp_path):
    prefix, before = write(tmp_path / "a", ROWS), len(list(Path("/dev/fd").iterdir()))
    corpora = [Sentences(prefix, side(10)) for _ in range(1200)]
    assert len(list(Path("/dev/fd").iterdir())) <= before and ids(corpora[-1]) == ROWS
