"""The cache is private, keeps to its size, and removes nothing that is in use or not its own."""

import os
import subprocess
import sys
import time

import pytest

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.opening import open_corpus
from pipetrain.errors import UserError
from tests.data.corpora import PAIRS, de_en
from tests.data.tables import tsv

DAY = 24 * 3600
# Another process that makes an entry of 1,000 bytes for each name, and ends when its input does.
JOB = """
import sys
from pipetrain.data.caching.entries import cache_entry
for name in sys.argv[1:]:
    print(cache_entry((name,), lambda path: (path / "text").write_bytes(bytes(1000))), flush=True)
sys.stdin.read()
"""


def entry(name):
    return cache_entry((name,), lambda folder: (folder / "text").write_bytes(bytes(1000)))


def job(*names):
    command = [sys.executable, "-c", JOB, *names]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def left_by_ended_job(cache, *names):
    """Return the entries, of which the first was used longest ago."""
    entries = [cache / line for line in job(*names).communicate()[0].splitlines()]
    for age, path in enumerate(reversed(entries), 1):
        os.utime(path, (time.time() - age * DAY,) * 2)
    return entries


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def test_copies_of_a_corpus_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "new" / "cache"))
    (tmp_path / "train.tsv").write_bytes(tsv(PAIRS))
    open_corpus(de_en(tmp_path, bpe="none"), ["train"])
    assert list((tmp_path / "new/cache").glob("*/text.de"))
    assert not open_to_others(tmp_path / "new/cache")


def test_entries_are_private_in_a_folder_that_others_can_read(cache):
    cache.chmod(0o755)
    assert not open_to_others(entry("a"))
    assert open_to_others(cache) == [cache]


def test_two_users_never_share_an_entry(monkeypatch):
    mine, uid = entry("a"), os.getuid()
    monkeypatch.setattr(os, "getuid", lambda: uid + 1)
    assert entry("a") != mine


def test_the_least_recently_used_go_but_nothing_that_is_in_use_or_foreign(cache, monkeypatch):
    running, with_notes, oldest, newer = left_by_ended_job(cache, *"abcd")
    (with_notes / "notes.txt").write_text("mine")
    (foreign := cache / ("f" * 32)).mkdir()
    (foreign / "thesis.tex").write_bytes(bytes(9000))
    with job("a") as process:
        process.stdout.readline()
        os.utime(running, (0, 0))
        monkeypatch.setenv("PIPETRAIN_CACHE_GB", "3.5e-6")
        first = entry("e")
        assert set(cache.glob("[!.]*")) == {running, with_notes, foreign, newer, first}
        assert not oldest.exists() and (with_notes / "text").exists()
        process.kill()
    monkeypatch.setenv("PIPETRAIN_CACHE_GB", "0")
    second = entry("f")
    assert set(cache.glob("[!.]*")) == {with_notes, foreign, first, second}


def test_an_entry_goes_after_a_month_unless_another_host_uses_it(cache):
    unused, elsewhere, recent = left_by_ended_job(cache, *"abc")
    for path in (unused, elsewhere):
        os.utime(path, (time.time() - 40 * DAY,) * 2)
    (next(cache.glob(".in-use*")) / ".another-host@1.lease").write_text(f"{elsewhere.name}\n")
    new = entry("d")
    assert set(cache.glob("[!.]*")) == {elsewhere, recent, new}


@pytest.mark.parametrize("limit", ["10G", "-1", "nan"])
def test_the_limit_is_a_number(monkeypatch, limit):
    monkeypatch.setenv("PIPETRAIN_CACHE_GB", limit)
    with pytest.raises(UserError, match="must be a number of gigabytes"):
        entry("a")
