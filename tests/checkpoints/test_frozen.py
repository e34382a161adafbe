"""A run with frozen weights stores them once, and ends with checkpoints that stand alone."""

import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pipetrain.checkpoints import saving
from pipetrain.checkpoints.folder import BEST, LAST
from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.training.updater import Updater
from tests.command import in_process
from tests.tiny import whole
from tests.toy import TOY, history, tensors

STOPPED = 128 + signal.SIGTERM
VALIDATING = ["--validate-interval-updates", 2, "--max-update", 6]


@contextmanager
def signal_in(owner, name, number=1):
    """Send SIGTERM as a function is called for the `number`th time. Yield the calls' arguments."""
    function, calls = getattr(owner, name), []

    def signalled(*args):
        calls.append(args)
        if len(calls) == number:
            signal.raise_signal(signal.SIGTERM)
        return function(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, signalled)
        yield calls


def frozen_files(run):
    return sorted(run.glob("frozen_*"))


def all_of(path):
    return whole(read_checkpoint(path).tensors)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def lora_runs(toy, toy_run, tmp_path_factory):
    """Return a run that was stopped after update 3 of 6, and one that was not. Its base is gone."""
    folder = tmp_path_factory.mktemp("lora")
    base = shutil.copy(toy_run / LAST, folder / "base.safetensors")
    command = ["train", toy, *TOY, *VALIDATING, "--finetune-from-model", base, "--lora-rank", 2]
    in_process(*command, "--save-dir", folder / "unbroken")
    with signal_in(Updater, "update", 3):
        in_process(*command, "--save-dir", folder / "stopped", status=STOPPED)
    base.unlink()
    return folder / "stopped", folder / "unbroken"


@pytest.fixture
def stopped(lora_runs, tmp_path):
    return shutil.copytree(lora_runs[0], tmp_path / "run")


def resume(run, *flags, status=0):
    return in_process("train", "--save-dir", run, *flags, status=status).stderr


def test_a_stopped_run_saves_its_adapters_and_ends_as_the_unbroken_one(stopped, lora_runs):
    assert all(
        ".lora." in key for name in (LAST, BEST) for key in tensors(stopped, Path(name).stem)
    )
    assert len(frozen_files(stopped)) == 1
    assert "the frozen weights are in" not in resume(stopped)
    assert not frozen_files(stopped)
    for name in ("checkpoint_last", "checkpoint_best"):
        assert "model/source_embedding.weight" in tensors(stopped, name)
        assert_same(tensors(stopped, name), tensors(lora_runs[1], name))
    assert history(stopped) == history(lora_runs[1])


def test_a_stopped_run_resumes_on_another_split(stopped, lora_runs):
    split = ["--pipeline-balance", "2,3,1", "--pipeline-devices", "0,1,0", "--pipeline-chunks", 1]
    assert "the frozen weights are in" not in resume(stopped, *split)
    torch.testing.assert_close(tensors(stopped), tensors(lora_runs[1]))


def test_a_limit_that_a_stopped_run_has_reached_completes_it(stopped):
    expected = all_of(stopped / LAST)
    assert "done after update 3" in resume(stopped, "--max-update", 1)
    assert_same(tensors(stopped), expected)
    assert not frozen_files(stopped)


def test_a_stopped_run_goes_on_with_other_frozen_weights(train, tmp_path):
    flags = ["--disable-validation", "--freeze", "encoder", "--max-update", 2]
    train(*flags, name="finished")
    with signal_in(Updater, "update", 2):
        train(*flags, status=STOPPED)
    for name in ("finished", "run"):
        train("--freeze", "decoder.0", "--max-update", 4, name=name)
    assert_same(tensors(tmp_path / "run"), tensors(tmp_path / "finished"))
    assert not frozen_files(tmp_path / "run")


def test_the_frozen_weights_are_stored_before_the_first_update(train, tmp_path, monkeypatch):
    def update(*args, update=Updater.update):
        assert frozen_files(tmp_path / "run")
        monkeypatch.delattr(saving, "write_frozen")
        signal.raise_signal(signal.SIGTERM)
        return update(*args)

    monkeypatch.setattr(Updater, "update", update)
    train("--freeze", "encoder", status=STOPPED)
    assert all("/decoder." in key for key in tensors(tmp_path / "run"))


def test_every_command_takes_a_stopped_run_as_it_takes_a_whole_one(stopped, toy, train, tmp_path):
    complete = shutil.copytree(stopped, tmp_path / "complete")
    saving.Saver(complete).finish()
    assert not frozen_files(complete)

    def results(run):
        mean, export = (tmp_path / f"{run.name}-{kind}" for kind in ("mean", "export"))
        in_process("average", run / BEST, run / LAST, "--output", mean)
        in_process("export", "--path", run, "--format", "fairseq", "--output", export)
        tuning = ["--finetune-from-model", run / LAST, "--max-update", 1, "--disable-validation"]
        train(*tuning, name=f"{run.name}-tuned")
        text = in_process("translate", "--path", run, "--input", toy / "test.de").stdout
        scores = in_process("evaluate", toy, "--path", run / LAST, "--beam", 1).stdout
        exported = torch.load(export / "model.pt", weights_only=False)["model"]
        weights = load_file(mean), exported, tensors(tmp_path / f"{run.name}-tuned")
        return weights, text, scores.partition(" sentences")[0]

    actual, expected = results(stopped), results(complete)
    assert_same(actual[0], expected[0])
    assert actual[1:] == expected[1:]


def test_a_file_that_is_copied_alone_says_what_it_lacks(stopped, lora_runs, toy, tmp_path):
    (frozen,), expected = frozen_files(stopped), all_of(stopped / LAST)
    copy = shutil.copy(stopped / LAST, tmp_path / "mine.safetensors")
    log = in_process("translate", "--path", copy, "--input", toy / "test.de", status=2).stderr
    assert f"are in {frozen.name}, which is not in the same folder" in log
    assert "only the frozen weights" in in_process("translate", "--path", frozen, status=2).stderr
    for beside in (frozen, lora_runs[1] / LAST):
        shutil.copy(beside, tmp_path)
        assert_same(all_of(copy), expected)
        (tmp_path / beside.name).unlink()
    (tmp_path / "link.safetensors").symlink_to(stopped / LAST)
    assert_same(all_of(tmp_path / "link.safetensors"), expected)


@pytest.mark.parametrize("fault", ["missing", "cut", "one bit", "other weights"])
def test_a_run_never_resumes_on_other_frozen_weights(fault, stopped, toy_run):
    (frozen,), before = frozen_files(stopped), (stopped / LAST).read_bytes()
    content = frozen.read_bytes()
    frozen.unlink()
    if fault == "other weights":
        shutil.copy(min(toy_run.glob("checkpoint1*")), frozen)
    elif fault != "missing":
        frozen.write_bytes(content[:-1] + (b"" if fault == "cut" else bytes([content[-1] ^ 1])))
    assert frozen.name in resume(stopped, status=2)
    assert (stopped / LAST).read_bytes() == before


def test_a_frozen_file_is_kept_while_any_file_needs_it(train, tmp_path):
    run, flags = tmp_path / "run", ["--save-interval-updates", 1, "--keep-interval-updates", 2]
    flags += ["--disable-validation"]
    train(*flags, "--freeze", "encoder", "--max-update", 2)
    (first,), expected = frozen_files(run), tensors(run)
    mine = shutil.copy(run / "checkpoint_1_2.safetensors", run / "mine.bak")
    train(*flags, "--freeze", "decoder.0", "--max-update", 4)
    assert len(frozen_files(run)) == 2
    train(*flags, "--freeze", "none", "--max-update", 6)
    assert frozen_files(run) == [first]
    assert_same(all_of(mine), expected)
    mine.unlink()
    train(*flags, "--max-update", 6)
    assert not frozen_files(run)


def test_a_damaged_frozen_file_is_replaced_before_a_save_relies_on_it(train, tmp_path):
    run, flags = tmp_path / "run", ["--freeze", "encoder", "--save-interval-updates", 1]
    train(*flags, "--max-update", 1)
    (frozen,) = frozen_files(run)
    content = frozen.read_bytes()
    frozen.write_bytes(content[:-4] + b"oops")
    train(*flags, "--max-update", 2)
    assert frozen.read_bytes() == content


def test_a_frozen_file_that_is_removed_meanwhile_is_written_again(stopped, lora_runs, monkeypatch):
    def update(*args, update=Updater.update):
        for path in frozen_files(stopped):
            path.unlink()
        return update(*args)

    monkeypatch.setattr(Updater, "update", update)
    resume(stopped)
    assert_same(tensors(stopped), tensors(lora_runs[1]))


def test_a_kill_at_any_step_of_the_end_is_harmless(stopped, lora_runs, tmp_path, monkeypatch):
    def copy_folder_before(name):
        function = getattr(saving, name)

        def step(*args):
            killed.append(shutil.copytree(stopped, tmp_path / f"killed-{len(killed)}"))
            return function(*args)

        patch.setattr(saving, name, step)

    killed = []
    with monkeypatch.context() as patch:
        copy_folder_before("read_checkpoint")
        copy_folder_before("remove_unneeded_frozen")
        resume(stopped)
    for run in killed[-3:]:  # Neither file is complete, then one is, then both.
        assert frozen_files(run) and "done after update 6" in resume(run)
        assert not frozen_files(run)
        for name in ("checkpoint_last", "checkpoint_best"):
            assert_same(tensors(run, name), tensors(lora_runs[1], name))


def test_without_last_checkpoints_the_final_one_stands_alone(train, tmp_path):
    train("--freeze", "encoder", "--no-last-checkpoints", "--disable-validation", "--max-update", 2)
    assert "model/source_embedding.weight" in tensors(tmp_path / "run", "checkpoint_1_2")
    assert not frozen_files(tmp_path / "run")


def test_a_signal_during_a_save_needs_no_further_update_or_save(train):
    with signal_in(saving.Saver, "save") as saves:
        log = train("--save-interval-updates", 2, status=STOPPED)
    assert "stopped by SIGTERM after update 2" in log and len(saves) == 1
