"""The names in a run's folder: each has bytes of its own, and which ones a run writes."""

import shutil
import signal
from dataclasses import replace

import pytest
import torch

from pipetrain.checkpoints.folder import BEST, LAST, latest_checkpoint
from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.checkpoints.saving import Saver, SaveReason
from pipetrain.checkpoints.upgrading import separate_hard_links
from pipetrain.training.updater import Updater
from tests.toy import history, tensors

NO_LAST = ["--no-last-checkpoints"]


def names(run):
    return {path.name for path in run.glob("*.safetensors")}


def test_copying_onto_one_name_leaves_the_others(train, tmp_path):
    run = tmp_path / "run"
    train("--max-epoch", 1)
    saved = {name: (run / name).read_bytes() for name in names(run)}
    assert len(saved) == 3 and len(set(saved.values())) == 1
    for name in saved:
        assert (run / name).read_bytes() == saved[name]
        (run / name).write_bytes(b"written in place, as cp does")


def test_hard_links_become_files_and_symbolic_links_stay(tmp_path):
    (tmp_path / BEST).write_bytes(b"model")
    (tmp_path / BEST).chmod(0o640)
    for name in (LAST, "checkpoint3.safetensors"):
        (tmp_path / name).hardlink_to(tmp_path / BEST)
    (tmp_path / "checkpoint2.safetensors").symlink_to(BEST)
    before = (tmp_path / BEST).stat()
    separate_hard_links(tmp_path)
    assert (tmp_path / "checkpoint2.safetensors").is_symlink()
    for path in tmp_path.iterdir():
        after = path.stat()
        assert path.read_bytes() == b"model" and after.st_nlink == 1
        assert (after.st_mode, after.st_mtime) == (before.st_mode, before.st_mtime)


def test_resuming_separates_the_hard_links_of_an_earlier_release(train, tmp_path):
    run = tmp_path / "run"
    train("--max-epoch", 1)
    for name in (BEST, LAST):
        (run / name).unlink()
        (run / name).hardlink_to(run / "checkpoint1.safetensors")
    train("--max-epoch", 1)
    assert [(run / name).stat().st_nlink for name in names(run)] == [1, 1, 1]


def test_a_signal_loses_nothing_without_last_checkpoints(train, tmp_path, monkeypatch):
    def update_and_signal(*args):
        signal.raise_signal(signal.SIGTERM)
        return update(*args)

    update = Updater.update
    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", update_and_signal)
        train(*NO_LAST, "--max-epoch", 1, status=128 + signal.SIGTERM)
    assert "after update 1\n" in train(*NO_LAST, "--max-epoch", 1)
    assert names(tmp_path / "run") == {BEST, "checkpoint1.safetensors"}


def test_without_a_last_checkpoint_a_run_resumes_exactly(train, tmp_path):
    train("--max-epoch", 3, name="unbroken")
    train("--max-epoch", 1)
    for epoch in (2, 3):
        assert f"after update {9 * epoch - 9}" in train(*NO_LAST, "--max-epoch", epoch)
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    assert names(run) == names(unbroken) - {LAST}
    torch.testing.assert_close(tensors(run, "checkpoint3"), tensors(unbroken), rtol=0, atol=0)
    assert history(run) == history(unbroken)


@pytest.mark.parametrize(
    ("reason", "has_best", "new"),
    [
        (SaveReason.SCHEDULED, True, set()),
        (SaveReason.FINISHED, True, set()),
        (SaveReason.FINISHED, False, {"checkpoint_13_110.safetensors"}),
        (SaveReason.INTERRUPTED, True, {LAST}),
    ],
)
def test_what_stands_in_for_the_last_checkpoint(reason, has_best, new, toy_run, tmp_path):
    checkpoint = read_checkpoint(toy_run / LAST)
    checkpoint.progress = replace(checkpoint.progress, num_updates=110, epoch=13, batches_done=2)
    config = checkpoint.config.checkpoint
    config.save_dir, config.no_last_checkpoints = str(tmp_path), True
    if has_best:
        shutil.copy(toy_run / BEST, tmp_path)
    assert Saver(tmp_path).save(checkpoint, [], reason) == bool(new)
    assert names(tmp_path) - {BEST} == new

    checkpoint.progress.num_updates += 1
    Saver(tmp_path).save(checkpoint, [BEST], SaveReason.SCHEDULED)
    assert latest_checkpoint(tmp_path) == tmp_path / BEST


def test_a_run_that_went_back_resumes_from_there(train, tmp_path):
    train(*NO_LAST, "--max-epoch", 3)
    back = ["--restore-file", tmp_path / "run/checkpoint1.safetensors", "--max-epoch", 2]
    train(*NO_LAST, *back)
    assert "after update 18\n" in train(*NO_LAST, *back).partition("resuming")[2]
