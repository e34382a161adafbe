"""What goes wrong around a run costs none of its updates, and is found in its log."""

import errno
import resource
import shutil

import pytest
import torch

from pipetrain.reporting.reporter import FolderReporter
from pipetrain.training import run, validator
from pipetrain.training.updater import Updater
from tests.toy import history, tensors, write_toy


def before_call(monkeypatch, owner, name, number, action):
    function, calls = getattr(owner, name), []

    def counted(*args):
        calls.append(1)
        if len(calls) == number:
            action()
        return function(*args)

    monkeypatch.setattr(owner, name, counted)


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize("removed", ["run/tensorboard", "data", "run"])
def test_training_goes_on_when_a_folder_is_removed(removed, train, tmp_path, monkeypatch):
    data = write_toy(tmp_path / "data")
    before_call(monkeypatch, Updater, "update", 3, lambda: shutil.rmtree(tmp_path / removed))
    assert "done after update 5" in train("--max-update", 5, "--eval-bleu", data=data)
    assert tensors(tmp_path / "run") and any((tmp_path / "run/tensorboard").iterdir())


@pytest.mark.parametrize(
    ("owner", "name", "number", "error"),
    [
        (validator, "translate_split", 1, MemoryError("in beam search")),
        (FolderReporter, "log_lanes", 4, OSError(errno.EIO, "Input/output error", "trace.json")),
    ],
)
def test_a_failure_outside_the_update_saves_first(
    owner, name, number, error, train, tmp_path, monkeypatch
):
    flags = ["--max-update", 6, "--eval-bleu", "--validate-interval-updates", 4]
    train(*flags, name="unbroken")
    before_call(monkeypatch, owner, name, number, raising(error))
    last_words = train(*flags, status=1).splitlines()[-1].removeprefix("error: ")
    assert (tmp_path / "run/train.log").read_text().endswith(f"{last_words}\n")
    assert "after update 4" in train(*flags)
    actual, expected = tensors(tmp_path / "run"), tensors(tmp_path / "unbroken")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


def test_half_an_update_is_never_saved(train, tmp_path, monkeypatch):
    before_call(monkeypatch, Updater, "_grow_loss_scale", 3, raising(KeyError("bug")))
    train("--max-update", 6, status=1)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_a_full_disk_between_saves(train, tmp_path, monkeypatch):
    """A limit on the size of files stands in for it."""
    train("--max-update", 12, "--no-epoch-checkpoints")
    metrics, limits = tmp_path / "run/metrics.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    full = metrics.stat().st_size + 100, limits[1]
    before_call(
        monkeypatch, Updater, "update", 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, full)
    )
    try:
        log = train("--max-update", 15, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"error: {metrics}: File too large. Make room" in log and "Traceback" not in log
    train("--max-update", 15)
    assert len(history(tmp_path / "run", "train_inner")) == 15


def test_the_log_has_the_first_note_and_a_failure_at_the_start(train, tmp_path, monkeypatch):
    before_call(monkeypatch, run, "make_plan", 1, raising(KeyError("bug")))
    train("--num-workers", 2, status=1)
    written = (tmp_path / "run/train.log").read_text()
    assert "no difference here: --num-workers" in written and "KeyError: 'bug'" in written


def test_divergence_promises_no_checkpoint_that_is_not_there(train, tmp_path):
    flags = ["--fp16", "--lr", 1e6, "--max-update", 60, "--disable-validation"]
    log = train(*flags, status=1)
    assert "has diverged" in log and "best checkpoint" not in log
    assert "has diverged" in (tmp_path / "run/train.log").read_text()
