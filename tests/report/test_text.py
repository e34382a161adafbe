"""`pipetrain report` as text and as JSON, on everything that --path takes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pipetrain.checkpoints.tensor_file import TensorFile
from tests.command import in_process, metrics
from tests.pretrained.made_up import save_model
from tests.toy import corpora, write_languages

TESTS = Path(__file__).parents[1]
STORED = sorted(TESTS.glob("checkpoints/format_*"))


def report(*names):
    return json.loads(in_process("report", *names, "--json").stdout)


def cells(text, name):
    """Return the cells of the first row with this name."""
    return re.split(r"  +", re.search(rf"^  {re.escape(name)}  +(.*)", text, re.M)[1])


def without_checkpoints(run, folder):
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def test_a_run_shows_its_languages_size_origin_updates_and_scores(split_run):
    done = in_process("report", split_run)
    best = load_file(split_run / "checkpoint_best.safetensors")
    parameters = sum(weight.numel() for name, weight in best.items() if name.startswith("model/"))
    assert cells(done.stdout, "languages") == ["de → en"]
    assert cells(done.stdout, "parameters") == [f"{parameters:,}"]
    assert cells(done.stdout, "origin") == ["trained from scratch"]
    assert (cells(done.stdout, "updates"), cells(done.stdout, "epochs")) == (["18"], ["2"])
    assert not done.stderr

    (summary,) = report(split_run)["runs"]
    rows = [r for r in metrics(split_run, "valid") if r["num_updates"] == summary["best"]["update"]]
    for row, scores in zip(rows, summary["validation"], strict=True):
        assert (scores["subset"], scores["scores"]["bleu"]) == (row["subset"], row["bleu"])
        table = done.stdout.partition(f"Scores on {row['subset']}")[2]
        assert cells(table, "loss") == [f"{row['loss']:.3f}"]


def test_no_weight_is_read(split_run, monkeypatch):
    read, pieces = [], TensorFile.pieces
    monkeypatch.setattr(TensorFile, "pieces", lambda f, key: read.append(key) or pieces(f, key))
    report(split_run)
    assert {key.partition("/")[0] for key in read} == {"codec"}


def test_runs_with_one_name_are_told_apart_and_only_differences_shown(train, tmp_path):
    train("--max-update", 1, "--lr", 0.25, name="a/run")
    train("--max-update", 1, "--lr", 0.5, name="b/run")
    first, second = tmp_path / "a/run", tmp_path / "b/run"
    assert report(first, second)["differences"] == {
        "optimization.lr": {"a/run": 0.25, "b/run": 0.5}
    }
    text = in_process("report", first, second).stdout
    assert text.endswith("Settings that differ  a/run  b/run\n  --lr                0.25   0.5\n")
    losses = [f"{metrics(run, 'valid')[0]['loss']:.3f}" for run in (first, second)]
    assert cells(text, "loss") == losses
    assert [run["label"] for run in report(first, first)["runs"]] == ["run", "run (2)"]
    assert report(f"{first}:{second}") == report(first, second)


def test_every_stored_format_and_fairseq_fit_80_columns_together():
    names = [*STORED, TESTS / "fairseq/fixtures/pipelined.pt", TESTS / "fairseq/fixtures/bart.pt"]
    text = in_process("report", *names).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert all(name.name in text for name in names)
    both = report(*names)
    oldest, *_, fairseq = both["runs"]
    assert (oldest["updates"], oldest["languages"]) == (60, [["de", "en"]])
    assert oldest["best"]["metric"] == "loss"
    assert (fairseq["origin"], fairseq["updates"]) == ("fairseq checkpoint", 610)
    assert "LoRA of rank 1" in report(TESTS / "checkpoints/format_3_frozen")["runs"][0]["origin"]
    assert "bart.pt" not in both["differences"]["optimization.lr"]  # It would be our default.


@pytest.mark.parametrize("kind", ["t5-tasks", "nllb"])
def test_a_hugging_face_model_needs_no_weights(kind, tmp_path):
    save_model(kind, tmp_path / kind)
    weights = tmp_path / kind / "model.safetensors"
    parameters = sum(weight.numel() for weight in load_file(weights).values())
    weights.unlink()
    (summary,) = report(tmp_path / kind)["runs"]
    assert (summary["origin"], summary["parameters"]) == ("Hugging Face model", parameters)
    assert (summary["updates"], summary["multilingual"]) == (None, kind == "nllb")
    assert summary["languages"] == ([] if kind == "nllb" else [["de", "en"], ["de", "fr"]])


def test_a_mixture_lists_its_directions(tmp_path, train):
    entries = write_languages(tmp_path / "data")
    train("--max-update", 1, "--disable-validation", data=corpora(entries))
    assert report(tmp_path / "run")["runs"][0]["languages"] == [["de", "en"], ["de", "fr"]]


def test_a_checkpoint_has_its_own_scores_and_a_mean_has_none(split_run, tmp_path):
    first, last = (split_run / f"checkpoint{epoch}.safetensors" for epoch in (1, 2))
    in_process("average", first, last, "--output", tmp_path / "mean.safetensors")
    early, mean = report(first, tmp_path / "mean.safetensors")["runs"]
    assert (early["label"], early["updates"]) == ("run/checkpoint1.safetensors", 9)
    assert early["validation"][0]["scores"]["loss"] == metrics(split_run, "valid")[0]["loss"]
    assert mean["origin"].startswith("mean of 2 checkpoints")
    assert (mean["validation"], mean["best"]) == ([], None)


def test_a_run_that_has_saved_nothing_and_is_in_the_middle_of_a_line(split_run, tmp_path):
    run = without_checkpoints(split_run, tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        row = {"event": "valid", "subset": "valid", "loss": None, "num_updates": 19}
        file.write(f'{json.dumps(row)}\n{{"event": "train_in')
    done = in_process("report", run)
    assert cells(done.stdout, "checkpoint") == ["none saved"]
    assert (cells(done.stdout, "updates"), cells(done.stdout, "loss")) == (["19"], ["not finite"])
    assert not done.stderr
    assert report(run)["runs"][0]["validation"][0]["scores"] == {"loss": None}

    (run / "metrics.jsonl").unlink()
    assert report(run)["runs"][0]["updates"] == 0


def test_a_resumed_runs_rows_replace_those_that_it_went_back_on(split_run, tmp_path):
    run = without_checkpoints(split_run, tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"event": "tr\n{"event": "train_inner", "loss": 1.0, "num_updates": 10}\n')
    done = in_process("report", run)
    assert (cells(done.stdout, "updates"), cells(done.stdout, "at update")) == (["10"], ["9"])
    assert "has 1 damaged line(s)" in done.stderr


def test_a_terminal_gets_no_control_character(tmp_path):
    run = shutil.copytree(STORED[0], tmp_path / "\x1b[31mred")
    assert in_process("report", run).stdout.startswith("\\x1b[31mred\n")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "does not exist. Expected a run's folder"),
        (".", "holds no checkpoint_best.safetensors"),
        ("notes.txt", "not a checkpoint"),
        ("", "is empty. Name a run's folder"),
    ],
)
def test_what_is_no_run_is_refused(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("Some notes.\n")
    done = in_process("report", STORED[0], name, status=2)
    assert message in done.stderr and not done.stdout
