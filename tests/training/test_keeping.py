"""What else a run keeps: its best few checkpoints, and its numbers in Weights & Biases."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from pipetrain.reporting.wandb_run import WandbRun
from pipetrain.schema import Config
from tests.command import metrics, pipetrain
from tests.toy import TOY, corpora, write_toy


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


def test_wandb_gets_the_metrics_offline_and_nothing_private(tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    run, folders = (
        tmp_path / "secret-run",
        ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"),
    )
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PREFIX": "secret: "}
    env |= dict.fromkeys(folders, str(tmp_path))
    (tmp_path / "mine.yaml").write_text("data:\n  source_prefix: ${oc.env:PREFIX}\n")
    data = [{"path": str(write_toy(tmp_path / f"secret-{n}", seed=n))} for n in (1, 2)]
    flags = ["--wandb-project", "toys", "--max-update", 2, "--save-dir", run, "--optimizer", "adam"]
    flags += ["--config", tmp_path / "mine.yaml", corpora(data)]
    assert "going on without" not in pipetrain("train", *TOY, *flags, env=env).stderr
    (sent,) = run.glob("wandb/*-run-*")
    records = list(map(Record.FromString, leveldb_records(next(sent.glob("*.wandb")))))
    assert {record.run.project for record in records} == {"", "toys"}
    text = str(records)
    assert "encoder_embed_dim" in text and "valid_2/loss" in text
    for private in ("secret", str(tmp_path), sys.prefix, str(Path.cwd()), "host:", "commit:"):
        assert private not in text
    assert not list((sent / "files").iterdir())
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


def test_wandb_gets_a_number_for_a_workers_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    lanes = {"busy/cpu:0": 1, "busy/host7/cuda:0": 2, "busy/replica 1 host7/cuda:0": 3}
    WandbRun(Config(), "id").scalars("train_lanes", lanes, 5)
    assert list(wandb.init().log.call_args.args[0]) == [
        "train_lanes/busy/cpu:0",
        "train_lanes/busy/worker_1/cuda:0",
        "train_lanes/busy/replica 1 worker_1/cuda:0",
        "num_updates",
    ]


def test_without_the_extra_the_run_names_it_and_goes_on(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert ".[wandb]" in train("--wandb-project", "toys", "--max-update", 1)
