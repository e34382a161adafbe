"""Text that changes, and a cache that is damaged, while or after they are prepared."""

import os
import signal

import pytest

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.opening import open_corpus
from pipetrain.data.text import Snapshot
from pipetrain.errors import UserError
from tests.command import in_process
from tests.data.corpora import PAIRS, contents, de_en, ids, write_corpus


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path / "text")


def prepare(folder, destdir, status=0):
    prefixes = ["--trainpref", folder / "train", "--validpref", folder / "valid"]
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--destdir", destdir]
    return in_process("prepare", *prefixes, *flags, status=status).stderr


def seen(folder):
    corpus = open_corpus(de_en(folder), ["train", "valid"])
    return corpus.tokenizer, [(ids(s.source), ids(s.target)) for s in corpus.splits.values()]


def before(monkeypatch, step, action):
    original = getattr(Bitext, step)
    monkeypatch.setattr(Bitext, step, lambda *a, **k: (action(), original(*a, **k))[1])


def edit(path):
    """It keeps its size and its date."""
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"e", b"x"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("step", ["check", "binarize"])
def test_text_that_changes_meanwhile_is_never_cached(folder, tmp_path, monkeypatch, step):
    with monkeypatch.context() as patch:
        patch.setenv("PIPETRAIN_CACHE", str(tmp_path / "other cache"))
        clean = seen(folder)
    with monkeypatch.context() as patch:
        before(patch, step, lambda: edit(folder / "train.en"))
        with pytest.raises(UserError, match=r"train\.en changed while"):
            seen(folder)
    assert seen(write_corpus(folder)) == clean


def test_a_change_that_was_undone_is_noticed(folder):
    snapshot = Snapshot(path := folder / "train.de")
    snapshot.check_unchanged()
    path.write_bytes(path.read_bytes())
    os.utime(path, (0, 0))
    with pytest.raises(UserError, match=r"train\.de changed while"):
        snapshot.check_unchanged()


def test_prepare_leaves_no_folder_when_the_text_changes(folder, tmp_path, monkeypatch):
    before(monkeypatch, "binarize", lambda: edit(folder / "valid.de"))
    assert "valid.de changed while" in prepare(folder, tmp_path / "new" / "bin", status=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("destdir", ["text", "new/bin"])
def test_a_signal_leaves_the_folder_as_it_was(folder, tmp_path, monkeypatch, destdir):
    there = sorted(tmp_path.rglob("*"))
    before(monkeypatch, "binarize", lambda: signal.raise_signal(signal.SIGINT))
    prepare(folder, tmp_path / destdir, status=130)
    assert sorted(tmp_path.rglob("*")) == there


@pytest.mark.parametrize("name", ["dict.de.txt", "pipetrain.json", "valid.de-en.en.txt"])
def test_a_users_file_or_link_in_the_way_is_kept(folder, name):
    for make in (lambda p: p.write_text("mine 1\n"), lambda p: p.symlink_to("nowhere")):
        make(folder / name)
        there = {path: path.lstat().st_mtime_ns for path in folder.iterdir()}
        assert f"{name} exists" in prepare(folder, folder, status=2)
        assert {path: path.lstat().st_mtime_ns for path in folder.iterdir()} == there
        (folder / name).unlink()


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_cache_entry_is_made_again(tmp_path, cache, log, damage):
    folder = write_corpus(tmp_path, train=PAIRS[:5], valid=PAIRS[5:7])
    clean, entries = seen(folder), {entry: contents(entry) for entry in cache.glob("[!.]*")}
    for entry, files in entries.items():
        for name, content in files.items():
            if damage == "remove":
                (entry / name).unlink()
            else:
                flipped = bytes([content[0] ^ 1]) + content[1:]
                (entry / name).write_bytes(flipped if damage == "flip" else content[:-2])
            log.clear()
            assert seen(folder) == clean and contents(entry) == files
            assert f"{entry} is damaged" in log.text
