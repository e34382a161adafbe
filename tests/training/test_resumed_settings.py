"""A resumed run takes what the command leaves out from its checkpoint, and keeps its best model."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.training import trainer
from tests.command import in_process
from tests.toy import TOY, history, tensors, write_toy

LAST, BEST = "checkpoint_last.safetensors", "checkpoint_best.safetensors"
TUNED = [
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 3, "--label-smoothing", 0.2),
    *("--use-ema", "--ema-decay", 0.9, "--weight-decay", 0.1, "--seed", 5, "--update-freq", 2),
    *("--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 3),
]


def resumed_config(folder, *flags):
    printed = in_process("train", "--save-dir", folder, *flags, "--print-config").stdout
    return yaml.safe_load(printed)


def test_a_folder_and_a_higher_limit_are_enough(train, tmp_path):
    train(*TUNED, "--max-update", 6, name="unbroken")
    train(*TUNED, "--max-update", 3)
    log = in_process("train", "--cpu", "--save-dir", tmp_path / "run", "--max-update", 6).stderr
    assert "2 stage(s) on 2 lane(s), 3 chunk(s)" in log
    expected = tensors(tmp_path / "unbroken")
    assert any(key.startswith("ema/") for key in expected)
    torch.testing.assert_close(tensors(tmp_path / "run"), expected, rtol=0, atol=0)


def test_what_is_typed_takes_the_place_of_what_it_contradicts(train, tmp_path):
    train(*TUNED, "--max-epoch", 1, "--bf16")
    run = tmp_path / "run"
    config = resumed_config(run, "--max-update", 99, "--fp16", "--lr", 0.5)
    limits = config["optimization"]
    assert (limits["max_update"], limits["max_epoch"], limits["lr"]) == (99, 0, 0.5)
    assert (config["common"]["fp16"], config["common"]["bf16"]) == (True, False)
    assert resumed_config(run, "--arch", "transformer")["model"]["encoder_layers"] == 1

    config = resumed_config(run, "--data-parallel", 2)
    assert config["pipeline"]["devices"] is None
    assert config["optimization"]["update_freq"] == [1]  # Still two batches in an update.


def test_a_run_is_found_from_another_working_folder(train, tmp_path, monkeypatch):
    write_toy(tmp_path / "text")
    monkeypatch.chdir(tmp_path)
    train("--max-update", 1, data="text")
    monkeypatch.chdir(tmp_path / "run")
    assert "after update 2" in in_process("train", "--save-dir", ".", "--max-update", 2).stderr


def test_a_restored_checkpoint_brings_its_settings(train, tmp_path):
    train(*TUNED, "--max-update", 1, "--tensorboard-logdir", tmp_path / "board")
    config = resumed_config(
        tmp_path / "new", "--restore-file", tmp_path / "run" / LAST, "--max-update", 2
    )
    assert config["optimization"]["label_smoothing"] == 0.2
    assert config["common"]["tensorboard_logdir"] is None


@pytest.mark.parametrize("change", ["text", "metric", "going back"])
def test_a_worse_model_never_replaces_the_best(change, train, tmp_path):
    data, run = write_toy(tmp_path / "data"), tmp_path / "run"
    train("--max-epoch", 3, data=data)
    best, flags = (run / BEST).read_bytes(), ["--max-epoch", 4, "--lr", 3]
    if change == "text":
        for path in data.glob("valid.*"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[2:]))
    elif change == "metric":
        flags += ["--best-checkpoint-metric", "ppl"]
    else:
        flags = ["--restore-file", run / "checkpoint1.safetensors", "--max-epoch", 2, "--lr", 1e-3]
    log = train(*flags, data=data)
    assert (run / BEST).read_bytes() == best
    if change != "going back":
        assert "scored again" in log
        scores = json.loads(
            in_process("evaluate", data, "--path", run, "--split", "valid", "--json").stdout
        )
        key = "loss" if change == "text" else "ppl"
        assert history(run, "valid")[-1][f"best_{key}"] == pytest.approx(scores[key], rel=1e-5)


def test_scoring_the_best_again_leaves_training_as_it_was(train, tmp_path):
    data, flags = write_toy(tmp_path / "data"), ["--use-ema", "--validate-interval-updates", 2]
    train(*flags, "--max-update", 6, data=data, name="unbroken")
    train(*flags, "--max-update", 3, data=data)
    (data / "valid.en").write_text("A B C\n" * 12)
    assert "scored again" in train("--max-update", 6, data=data)
    found, expected = tensors(tmp_path / "run"), tensors(tmp_path / "unbroken")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_long_epoch_is_saved_by_the_clock(train, monkeypatch):
    due = (number == 4 for number in count(1))
    assert train("--max-update", 3, "--save-interval-minutes", 1e-9, name="a").count(" saved ") == 3
    monkeypatch.setattr(trainer.Trainer, "_save_is_due", lambda _: next(due))
    assert train("--max-update", 6).count(" saved ") == 2


def test_a_checkpoint_names_no_absolute_path(train, toy, tmp_path):
    train("--max-update", 1, name="base")
    flags = ["--finetune-from-model", tmp_path / "base", "--log-file", tmp_path / "log.txt"]
    train(*flags, "--max-update", 1)
    content = (tmp_path / "run" / LAST).read_bytes()
    assert not any(str(path).encode() in content for path in (toy, tmp_path))

    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert read_checkpoint(Path(moved, LAST)).config.data.path == str(toy)
    (tmp_path / "run").mkdir()
    shutil.copy(Path(moved, LAST), tmp_path / "run")
    assert "resuming" in train(*flags, "--max-update", 2)


def test_only_a_command_that_is_not_fairseqs_starts_the_schedule_again(train, toy, tmp_path):
    schedule = ["--lr-scheduler", "inverse_sqrt", "--warmup-updates", 10]
    train(*schedule, "--max-update", 4)
    flags = ["--restore-file", tmp_path / "run" / LAST, "--reset-lr-scheduler", "--max-update", 5]
    train(*schedule, *flags, name="fairseq")
    in_process("train", *flags, "--save-dir", tmp_path / "ours")
    rates = [history(tmp_path / name, "train_inner")[-1]["lr"] for name in ("fairseq", "ours")]
    assert rates == pytest.approx([0.005, 0.001])


@pytest.mark.parametrize("change", [("--update-freq", 3), ("--batch-size", 4)])
def test_a_rate_falls_to_the_new_end_with_other_batches(change, train, tmp_path):
    train("--lr-scheduler", "polynomial_decay", "--max-epoch", 2)
    in_process("train", "--save-dir", tmp_path / "run", "--max-epoch", 3, *change)
    *rates, last = (row["lr"] for row in history(tmp_path / "run", "train_inner")[18:])
    assert min(rates) > 0 == last and rates == sorted(rates, reverse=True)


def test_a_restored_run_that_has_ended_needs_a_new_limit(train, tmp_path):
    train("--max-epoch", 1)
    flags = ["--restore-file", tmp_path / "run", "--save-dir", tmp_path / "new"]
    assert "reached its --max-epoch" in in_process("train", *flags, status=2).stderr


def test_another_optimiser_gets_none_of_the_old_state_when_the_best_is_scored_again(train):
    train("--max-update", 1, "optimization.optimizer=muon")
    flags = ["optimization.optimizer=adafactor", "--best-checkpoint-metric", "ppl"]
    assert "scored again" in train("--max-update", 2, *flags)


def test_epochs_can_be_kept_from_now_on(train, tmp_path):
    train("--max-epoch", 1, "--no-epoch-checkpoints")
    train("--max-epoch", 2, "--keep-last-epochs", 3)
    assert (tmp_path / "run/checkpoint2.safetensors").exists()


def test_a_requeued_job_of_fairseqs_keeps_its_replicas(train, tmp_path, monkeypatch):
    train("--max-update", 1, "--update-freq", 2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = resumed_config(tmp_path / "run", *TOY)
    assert (config["pipeline"]["data_parallel"], config["optimization"]["update_freq"]) == (2, [1])
