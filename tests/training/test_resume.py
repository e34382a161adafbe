"""A run that stops and goes on is the run that never stopped."""

import fcntl
import os
import shutil
import signal

import pytest
import torch

from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.checkpoints.lock import lock_run_folder
from pipetrain.training import validator
from pipetrain.training.updater import Updater
from tests.command import in_process
from tests.toy import contents, history, tensors, write_toy

SPLIT = ["--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2]


def assert_identical(first, second):
    torch.testing.assert_close(tensors(first), tensors(second), rtol=0, atol=0)


def signal_in_call(monkeypatch, owner, name, number):
    """SIGUSR1 arrives during that call of a function."""
    function, calls = getattr(owner, name), []

    def counted(*args):
        calls.append(1)
        if len(calls) == number:
            os.kill(os.getpid(), signal.SIGUSR1)
        return function(*args)

    monkeypatch.setattr(owner, name, counted)


@pytest.mark.parametrize(
    "moment",
    [
        (Updater, "update", 7),
        (Updater, "update", 9),  # The last of an epoch.
        (validator, "measure_loss", 2),
        (validator, "translate_split", 2),
    ],
    ids=lambda moment: f"{moment[1]}-{moment[2]}",
)
def test_a_stop_at_any_point_changes_nothing(moment, train, tmp_path, monkeypatch):
    flags = [*SPLIT, "--max-update", 20, "--log-interval", 4, "--validate-interval-updates", 6]
    flags += ["--eval-bleu", "--max-tokens-valid", 30, "--patience", 9]
    train(*flags, name="unbroken")
    signal_in_call(monkeypatch, *moment)
    assert "stopped by SIGUSR1" in train(*flags, status=128 + signal.SIGUSR1)
    assert "resuming" in train(*flags)

    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


def test_raising_the_limit_goes_on_across_an_epochs_end(train, tmp_path):
    train("--max-update", 20, name="unbroken")
    train("--max-update", 7)
    train("--max-update", 20)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert history(tmp_path / "run", "train_inner") == history(tmp_path / "unbroken", "train_inner")


def test_a_finished_run_is_left_as_it_is(train, tmp_path):
    train("--max-update", 3)
    rows, before = history(tmp_path / "run"), tensors(tmp_path / "run")
    assert "reached --max-update 3" in train("--max-update", 3)
    assert history(tmp_path / "run") == rows
    torch.testing.assert_close(tensors(tmp_path / "run"), before, rtol=0, atol=0)


def test_rows_after_the_checkpoint_are_not_repeated(train, tmp_path):
    """As after a kill, when metrics.jsonl is ahead of the checkpoint and ends in half a row."""
    train("--max-epoch", 2, name="unbroken")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run")
    (tmp_path / "run/checkpoint1.safetensors").replace(tmp_path / "run/checkpoint_last.safetensors")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"event": "tra')
    train("--max-epoch", 2)
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


def test_patience_and_the_best_score_are_kept(train, tmp_path):
    flags = ["--lr", 0, "--patience", 3, "--seed", 2, "--max-tokens-valid", 999]
    train(*flags, "--max-epoch", 3)
    best = (tmp_path / "run/checkpoint_best.safetensors").read_bytes()
    assert "after update 36: no better score in 3 validations" in train(*flags, "--max-epoch", 0)
    assert (tmp_path / "run/checkpoint_best.safetensors").read_bytes() == best


def test_another_split_goes_on_with_the_same_weights_and_moments(train, tmp_path):
    deep = ["--encoder-layers", 6, "--decoder-layers", 6, "--pipeline-chunks", 2, "--lr", 1e-3]
    halves = ["--pipeline-balance", "8,8", "--pipeline-devices", "0,1"]
    sixths = ["--pipeline-balance", "1,3,5,3,3,1", "--pipeline-devices", "0,1,0,2,3,0"]
    deep += ["--adam-eps", 1e-4]  # Or Adam magnifies the rounding in gradients that are all but 0.
    train(*deep, *halves, "--max-update", 4, name="unbroken")
    train(*deep, *halves, "--max-update", 2)
    train(*deep, *sixths, "--max-update", 4)
    torch.testing.assert_close(tensors(tmp_path / "run"), tensors(tmp_path / "unbroken"))


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_another_precision_keeps_step_rate_and_moments(precision, train, tmp_path):
    flags = ["--lr-scheduler", "inverse_sqrt", "--warmup-updates", 20]
    train(*flags, "--max-update", 6, name="unbroken")
    train(*flags, "--max-update", 4)
    train(*flags, "--max-update", 5, precision)
    train(*flags, "--max-update", 6)

    rates = [
        [(row["num_updates"], row["lr"]) for row in history(tmp_path / name, "train_inner")]
        for name in ("run", "unbroken")
    ]
    assert rates[0] == rates[1]
    assert (
        read_checkpoint(tmp_path / "run/checkpoint_last.safetensors").progress.optimizer_steps == 6
    )
    key = "exp_avg_sq/source_embedding.weight"
    actual, expected = tensors(tmp_path / "run")[key], tensors(tmp_path / "unbroken")[key]
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder-layers", 2], "--encoder-layers is 1 there and 2 here"),
        (["--decoder-ffn-embed-dim", 8], "--decoder-ffn-embed-dim is 24 there and 8 here"),
        (["--vocab-size", 99], "--vocab-size 8000, not 99"),
        (["-s", "en", "-t", "de"], "translates de to en"),
    ],
)
def test_another_model_is_refused_and_nothing_is_overwritten(flags, message, train, tmp_path):
    train("--max-update", 1)
    before = contents(tmp_path / "run")
    assert message in train("--max-update", 2, *flags, status=2)
    assert contents(tmp_path / "run") == before


def test_another_prepared_vocabulary_is_refused(train, tmp_path):
    for seed in (1, 2):
        text = write_toy(tmp_path / f"text{seed}", seed=seed)
        in_process(
            *("prepare", "-s", "de", "-t", "en", "--bpe", "none", "--joined-dictionary"),
            *("--trainpref", text / "train", "--validpref", text / "valid"),
            *("--destdir", tmp_path / f"data{seed}"),
        )
    train("--max-update", 1, data=tmp_path / "data1")
    before = contents(tmp_path / "run")
    assert "another vocabulary" in train("--max-update", 2, data=tmp_path / "data2", status=2)
    assert contents(tmp_path / "run") == before


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with lock_run_folder(tmp_path / "run"):
        assert "another run is training" in train("--max-update", 1, status=2)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_run_waits_for_the_lock_of_one_that_is_ending(train, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/.lock").open("w") as ending:
        fcntl.flock(ending, fcntl.LOCK_EX)
        monkeypatch.setattr("time.sleep", lambda _: ending.close())
        train("--max-update", 1)
        assert ending.closed
    assert (tmp_path / "run/checkpoint_last.safetensors").exists()


def test_the_saved_config_repeats_the_run(train, tmp_path):
    train(*SPLIT, "--max-update", 5, "--seed", 7)
    in_process("train", "--config", tmp_path / "run/config.yaml", "--save-dir", tmp_path / "again")
    assert_identical(tmp_path / "run", tmp_path / "again")


def test_resets_apply_once_so_that_a_restarted_job_resumes(train, tmp_path):
    train("--max-update", 5, name="first")
    flags = ["--restore-file", tmp_path / "first", "--reset-optimizer", "--reset-dataloader"]
    train(*flags, "--max-update", 4, name="unbroken")
    train(*flags, "--max-update", 2)
    train(*flags, "--max-update", 4)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert [row["num_updates"] for row in history(tmp_path / "run", "train_inner")] == [1, 2, 3, 4]


def test_fine_tuning_takes_the_weights_alone(train, toy_run, tmp_path):
    train("--finetune-from-model", toy_run, "--max-update", 1, "--lr", 0)
    actual, first = tensors(tmp_path / "run"), tensors(toy_run, "checkpoint_best")
    assert all(actual[key].equal(first[key]) for key in first if key.startswith("model/"))
    assert history(tmp_path / "run")[0]["num_updates"] == 1
