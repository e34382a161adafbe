"""What else a run keeps: its best few checkpoints, and its numbers in Weights & Biases."""

import json
import sys

import pytest

from tests.command import metrics, pipetrain
from tests.toy import TOY


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("chrf", -1)])
def test_the_best_few_checkpoints_are_kept_across_a_resume(train, tmp_path, metric, sign):
    run = tmp_path / "run"
    flags = ["--keep-best-checkpoints", 3, "--validate-interval-updates", 1, "--lr", 0.1]
    flags += ["--best-checkpoint-metric", metric, *["--eval-bleu", "--beam", 1] * (sign < 0)]
    train(*flags, "--max-update", 5)
    (run / "checkpoint.best_notes.txt").write_text("mine")
    train(*flags, "--max-update", 12)
    rows = sorted(metrics(run, "valid"), key=lambda row: sign * row[metric])
    names = [
        f"checkpoint.best_{metric}_{r[metric]:.4f}_{r['num_updates']}.safetensors" for r in rows
    ]
    assert {p.name for p in run.glob("checkpoint.best*")} == {
        *names[:3],
        "checkpoint.best_notes.txt",
    }
    assert (run / names[0]).read_bytes() == (run / "checkpoint_best.safetensors").read_bytes()


def test_wandb_gets_the_metrics_offline(toy, tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    run, folders = tmp_path / "run", ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= dict.fromkeys(folders, str(tmp_path))
    flags = ["--wandb-project", "toys", "--max-update", 2, "--save-dir", run]
    assert "going on without" not in pipetrain("train", toy, *TOY, *flags, env=env).stderr
    records = list(map(Record.FromString, leveldb_records(next(run.glob("wandb/*-run-*/*.wandb")))))
    assert {record.run.project for record in records} == {"", "toys"}
    logged = [
        json.loads(item.value_json)
        for record in records
        for item in record.history.item
        if "train_inner/loss" in [item.key, *item.nested_key]
    ]
    assert logged == [row["loss"] for row in metrics(run, "train_inner")]


def leveldb_records(path):
    """After a header of 7 bytes, each has a checksum, a length and a kind; 1 and 4 end a record."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        record += content[at + 7 : end]
        if content[at + 6] in (1, 4):
            yield record
            record = b""
        at = end


def test_without_the_extra_the_run_names_it_and_goes_on(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert ".[wandb]" in train("--wandb-project", "toys", "--max-update", 1)
