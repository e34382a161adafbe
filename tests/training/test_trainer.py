"""What a run validates, keeps and reports."""

import json
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipetrain.training import run_data, trainer, validator
from tests.command import metrics
from tests.toy import history, tensors, write_toy

SPLIT = ["--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2]


def saved(folder):
    return sorted(path.stem.removeprefix("checkpoint") for path in folder.glob("*.safetensors"))


def test_validating_twice_before_the_first_update_leaves_the_curve(train, tmp_path, monkeypatch):
    train(*SPLIT, "--max-update", 6, "--disable-validation", name="without")
    run_loop = trainer.Trainer.run

    def validate_first(self):
        self._validate(scheduled=True, epoch_over=False)
        self._validate(scheduled=True, epoch_over=False)
        return run_loop(self)

    monkeypatch.setattr(trainer.Trainer, "run", validate_first)
    train(*SPLIT, "--max-update", 6, "--eval-bleu", "--validate-interval-updates", 2)
    validations = history(tmp_path / "run", "valid")
    assert [row["num_updates"] for row in validations] == [0, 0, 2, 4, 6]
    assert validations[0] == validations[1]
    assert history(tmp_path / "run", "train_inner") == history(tmp_path / "without", "train_inner")
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "without"), rtol=0, atol=0
    )


def test_a_slow_start_validation_or_save_is_not_in_wps(train, tmp_path, monkeypatch):
    """On a clock that moves a second for each update, and an hour for everything else."""
    now = [0.0]

    def taking(seconds, owner, name):
        function = getattr(owner, name)

        def slow(*args, **kwargs):
            now[0] += seconds
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)

    taking(1, trainer.Updater, "update")
    for slow in [
        (run_data, "open_training_data"),
        (validator, "translate_split"),
        (trainer.Saver, "save"),
    ]:
        taking(3600, *slow)
    clock = type("Clock", (), {"perf_counter": lambda: now[0], "monotonic": time.monotonic})
    monkeypatch.setattr(trainer, "time", clock)
    train("--max-epoch", 2, "--log-interval", 4, "--save-interval-updates", 5, "--eval-bleu")
    rows = metrics(tmp_path / "run", "train_inner") + metrics(tmp_path / "run", "train")
    assert len(rows) == 6
    assert all(row["ups"] == 1 and row["wps"] == pytest.approx(row["wpb"]) for row in rows)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], ["1", "2", "3", "_best", "_last"]),
        (["--keep-last-epochs", 2], ["2", "3", "_best", "_last"]),
        (["--save-interval", 2, "--disable-validation"], ["2", "_last"]),
        (
            ["--no-epoch-checkpoints", "--save-interval-updates", 5, "--keep-interval-updates", 2],
            ["_3_20", "_3_25", "_best", "_last"],
        ),
        (["--no-save"], []),
    ],
)
def test_which_checkpoints_are_kept(flags, names, train, tmp_path):
    train("--max-epoch", 3, *flags)
    assert saved(tmp_path / "run") == names
    for name in ("config.yaml", "metrics.jsonl", "train.log", "tensorboard"):
        assert (tmp_path / "run" / name).exists()


@pytest.mark.parametrize(("metric", "pick"), [("loss", min), ("bleu", max)])
def test_the_best_checkpoint_has_the_best_score(metric, pick, train, tmp_path):
    train("--max-epoch", 6, "--lr", 0.05, "--eval-bleu", "--best-checkpoint-metric", metric)
    best = pick(metrics(tmp_path / "run", "valid"), key=lambda row: row[metric])
    expected = tensors(tmp_path / "run", f"checkpoint{best['epoch']}")
    torch.testing.assert_close(tensors(tmp_path / "run", "checkpoint_best"), expected)


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        (["--validate-interval", 2], [18, 27]),
        (["--validate-interval-updates", 12], [9, 12, 18, 24, 27]),
        (["--validate-after-updates", 10], [18, 27]),
    ],
)
def test_when_validation_comes(flags, updates, train, tmp_path):
    train("--max-epoch", 3, *flags)
    assert [row["num_updates"] for row in metrics(tmp_path / "run", "valid")] == updates


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--stop-time-hours", 1e-9], "update 1: reached --stop-time-hours"),
        (["--stop-min-lr", 1], "update 9: the learning rate fell"),
    ],
)
def test_other_reasons_to_stop(flags, reason, train):
    assert reason in train("--max-epoch", 3, *flags)


def test_every_report_has_the_same_numbers(train, tmp_path):
    log = train(*SPLIT, "--max-epoch", 1, "--eval-bleu", "--eval-bleu-print-samples")
    rows = {row["event"]: row for row in metrics(tmp_path / "run")}
    common = {"epoch", "num_updates", "loss", "nll_loss", "ppl", "wps", "ups", "wpb", "bsz", "wall"}
    assert rows["valid"].keys() >= common | {"bleu"}
    for event in ("train_inner", "train"):
        assert rows[event].keys() >= common | {"lr", "gnorm", "train_wall"}
    inner = rows["train_inner"]
    line = f"epoch 001 | loss {inner['loss']:.3f} | nll_loss {inner['nll_loss']:.3f} | ppl"
    written = (tmp_path / "run/train.log").read_text()
    for text in (line, "kept 72 of 72 pairs", "cpu:1", "source embedding", "translation "):
        assert text in log and text in written

    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert board.Scalars("train_inner/loss")[-1].value == pytest.approx(inner["loss"])
    assert board.Scalars("valid/bleu")[-1].value == pytest.approx(rows["valid"]["bleu"])
    assert board.Tensors("valid/samples/text_summary")


def test_log_formats(train, tmp_path):
    log = train("--max-update", 2, "--log-format", "json")
    rows = [json.loads(line[line.index("{") :]) for line in log.splitlines() if "{" in line]
    assert rows == metrics(tmp_path / "run")
    assert "epoch 001 | loss" not in train("--max-update", 4, "--log-format", "none")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--pipeline-balance", "2,3"], ["covers 5 blocks", "has 6", "--pipeline-balance auto"]),
        (["--pipeline-balance", "3,3", "--pipeline-devices", "0,1,2"], ["2 stages", "names 3"]),
        (["--pipeline-balance", "3,3", "--pipeline-devices", "0"], ["2 stages", "names 1"]),
        (["--pipeline-chunks", 0], ["--pipeline-chunks", "0", "1"]),
    ],
)
def test_an_impossible_split_is_refused_before_any_work(flags, words, train, tmp_path):
    log = train(*flags, data=tmp_path / "never opened", status=2)
    assert all(word in log for word in words)
    assert not (tmp_path / "run").exists()


def test_too_many_chunks_train_with_a_hint(train):
    assert "Fewer --pipeline-chunks" in train("--pipeline-chunks", 16, "--max-update", 2)


def test_misaligned_files_are_refused(train, tmp_path):
    data = write_toy(tmp_path / "data", train=100)
    (data / "train.en").write_text("A\n" * 99)
    log = train(data=data, status=2)
    assert "train.de has 100 lines" in log and "train.en has 99" in log


def test_blank_and_very_long_lines_in_every_split(train, tmp_path):
    data = write_toy(tmp_path / "data")
    for path in data.iterdir():
        source = path.suffix == ".de"
        with path.open("a") as file:
            file.write(("\na\n" if source else "A\n\n") + ("a " if source else "A ") * 2000 + "\n")
    log = train("--max-epoch", 1, "--eval-bleu", data=data)
    assert "kept 72 of 75 pairs; dropped 2 blank and 1 too long" in log
    assert log.index("valid: 1 of the pairs exceed") < log.index("epoch 001")
    assert metrics(tmp_path / "run", "train")[0]["bsz"] == 8
