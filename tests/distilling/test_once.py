"""A teacher translates each text once, whatever stops it, and stale text is never used."""

import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pipetrain.distilling import progress, sharing, translations
from pipetrain.distilling.translations import Translations
from pipetrain.loading.models import open_model
from tests.backends.runs import Running, wait_for
from tests.command import in_process
from tests.distilling.oracle import lines, pairs, translated, without_sources
from tests.toy import TOY, contents, tensors, write_toy


@pytest.fixture
def teacher(toy_run, tmp_path):
    """A teacher that a test may change."""
    return shutil.copy(toy_run / "checkpoint_last.safetensors", tmp_path / "teacher.safetensors")


def test_a_stopped_teacher_goes_on_where_it_was(
    train, teacher, cache, asked, tmp_path, monkeypatch
):
    monkeypatch.setattr(translations, "BLOCK_LINES", 20)
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    flags, append = ["--teacher", teacher, "--max-update", 2], Translations.append
    assert "20 of 72 sentences" in train(*flags, name="whole")
    sources = asked.copy()
    shutil.rmtree(cache)

    def tear_third_block(self, block):
        append(self, block)
        if len(asked) == 72 + 60:
            self.path.write_bytes(self.path.read_bytes()[:-9])
            raise KeyboardInterrupt

    monkeypatch.setattr(Translations, "append", tear_third_block)
    train(*flags, status=130)
    asked.clear()
    log = train(*flags)
    assert asked == sources[40:] and "has done 40 before" in log and " left" in log
    assert pairs(tmp_path / "run/distilled") == pairs(tmp_path / "whole/distilled")


def test_a_file_cut_at_any_byte_keeps_its_whole_blocks(tmp_path):
    rng, store = random.Random(0), Translations(tmp_path, "key")
    texts = [None, "", "a\u2028b", 'ü"\\', "]\n"]
    blocks = [rng.choices(texts, k=rng.randint(1, 3)) for _ in range(4)]
    for block in blocks:
        store.append(block)
    whole = store.path.read_bytes()
    for size in range(len(whole) + 1):
        store.path.write_bytes(whole[:size])
        kept = whole[:size].count(b"\n")
        assert store.resume(99) == sum(map(len, blocks[:kept]))
        assert list(store) == [text for block in blocks[:kept] for text in block]
        assert whole.startswith(store.path.read_bytes())
        assert store.path.read_bytes()[-1:] in (b"", b"\n")


@pytest.mark.slow
def test_sigkill_loses_at_most_a_block(teacher, tmp_path, cache):
    corpus, run = write_toy(tmp_path / "corpus", train=16_000), tmp_path / "run"
    flags = ["train", corpus, *TOY, "--teacher", teacher, "--max-update", 1, "--save-dir", run]
    running = Running([sys.executable, "-m", "pipetrain", *flags], tmp_path / "log")
    wait_for(lambda: any(path.stat().st_size for path in run.glob(".*/*.jsonl")))
    running.process.kill()
    assert running.status() and not (run / "distilled").exists()
    shutil.rmtree(cache, ignore_errors=True)
    assert ",000 before" in in_process(*flags).stderr
    rows = translated(teacher, corpus / "train.de")
    assert pairs(run / "distilled") == without_sources(rows, pairs(corpus, "valid"))


@pytest.mark.slow
def test_a_run_resumes_without_its_teacher_text_and_cache(train, toy, teacher, cache, tmp_path):
    news = shutil.copy(toy / "test.de", tmp_path / "news.de")
    flags = ["--teacher", teacher, "--monolingual", news]
    train(*flags, "--max-update", 6, name="whole")
    train(*flags, "--max-update", 2)
    shutil.rmtree(cache)
    teacher.unlink()
    news.unlink()
    train(*flags, "--max-update", 4)
    log = in_process("train", "--save-dir", tmp_path / "run", "--max-update", 6).stderr
    assert "warning" not in log
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_only_new_text_is_translated(train, toy, toy_run, teacher, asked, tmp_path):
    train("--teacher", teacher, "--max-update", 1)
    first = pairs(tmp_path / "run/distilled")
    asked.clear()
    train("--teacher", toy_run / "checkpoint12.safetensors", "--max-update", 2)  # The same weights.
    shutil.rmtree(tmp_path / "run/distilled")
    train("--max-update", 3)
    train("--teacher", teacher, "--seed", 2, "--max-update", 1, name="second")
    assert not asked
    assert pairs(tmp_path / "run/distilled") == pairs(tmp_path / "second/distilled") == first
    train("--teacher", teacher, "--monolingual", toy / "test.de", "--max-update", 1, name="third")
    assert asked == lines(toy / "test.de")
    train("--teacher", teacher, "--teacher-beam", 2, "--max-update", 1, name="fourth")
    assert asked[12:] == lines(toy / "train.de")


def test_a_changed_teacher_or_text_is_translated_again(train, toy, toy_run, teacher, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus")
    train("--teacher", teacher, "--max-update", 1, data=corpus)
    changes = [
        (toy_run / "checkpoint10.safetensors", teacher),
        (write_toy(tmp_path / "other", seed=1) / "train.de", corpus / "train.de"),
    ]
    for last, change in enumerate(changes, 2):
        before = pairs(tmp_path / "run/distilled")
        shutil.copy(*change)
        assert "the training data has changed" in train("--max-update", last, data=corpus)
        rows = without_sources(translated(teacher, corpus / "train.de"), pairs(corpus, "valid"))
        assert pairs(tmp_path / "run/distilled") == rows != before
    assert len(list((tmp_path / "run").glob(".*/*.jsonl"))) == 1


@pytest.mark.slow
def test_a_run_keeps_its_teacher_and_passes_it_to_no_other(
    train, toy, toy_run, teacher, asked, tmp_path
):
    run = tmp_path / "run"
    train("--teacher", teacher, "--max-update", 1)
    train("--max-update", 1, name="plain")
    before, other = contents(run), write_toy(tmp_path / "other", seed=1)
    asked.clear()
    for flags in (
        ["--teacher", toy_run / "checkpoint10.safetensors"],
        ["--teacher-beam", 1],
        ["--monolingual", toy / "test.de"],
        ["data.teacher=null"],
    ):
        assert "Choose another --save-dir" in train(*flags, "--max-update", 2, status=2)
    assert "on other data" in train("--max-update", 2, data=other, status=2)
    assert "without --teacher" in train("--teacher", teacher, name="plain", status=2)
    assert contents(run) == before

    train("--finetune-from-model", run, "--max-update", 1, name="tuned")
    assert open_model(tmp_path / "tuned").config.data.teacher is None
    alone = shutil.copy(run / "checkpoint_last.safetensors", tmp_path / "alone.safetensors")
    assert str(tmp_path).encode() not in alone.read_bytes()
    restoring = ["--restore-file", alone, "--max-update", 2]
    assert "where the run's --teacher is" in train(*restoring, name="restored", status=2)
    assert not asked


def test_a_users_files_in_the_corpus_folder_stay(train, teacher, asked, tmp_path):
    path = tmp_path / "run/distilled/train.en"
    path.parent.mkdir(parents=True)
    path.write_text("mine\n")
    assert "Move that away" in train("--teacher", teacher, status=2)
    assert path.read_text() == "mine\n" and not asked


class ThreadTeam:
    """One of two ranks that are threads."""

    def __init__(self, rank, board, barrier):
        self.is_leader, self._rank, self._board, self._barrier = rank == 0, rank, board, barrier

    def _gather(self, value):
        self._board[self._rank] = value
        self._barrier.wait()
        values = self._board.copy()
        self._barrier.wait()
        return values

    def run_on_leader(self, function):
        return self._gather(function() if self.is_leader else None)[0]

    def highest(self, value):
        return max(self._gather(value))


def test_a_host_without_the_runs_folder_gets_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_PIECE_CHARACTERS", 7)
    root, shared = tmp_path / "distilled", ([None, None], threading.Barrier(2, timeout=60))
    write_toy(root / "news", train=3, valid=0)
    (root / ".origin").write_text("ü\r\n")

    def read(rank, folder):
        with sharing.corpus_on_every_rank(folder, ThreadTeam(rank, *shared)) as found:
            return {path.relative_to(found): text for path, text in contents(found).items()}

    with ThreadPoolExecutor(2) as pool:
        original, copy = pool.map(read, (0, 1), (root, tmp_path / "elsewhere"))
    assert copy == original and len(copy) == 8
