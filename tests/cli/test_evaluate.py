"""`evaluate` and `average`, against validation and the sacrebleu command."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

from tests.command import in_process, metrics
from tests.toy import TOY, tensors


def evaluate(*args):
    return json.loads(in_process("evaluate", *args, "--json").stdout)


def test_validation_evaluate_and_the_sacrebleu_command_agree(toy, toy_run):
    scores = evaluate(toy, "--path", toy_run, "--split", "valid")
    assert list(scores) == [
        *("loss", "nll_loss", "ppl", "bleu", "chrf"),
        *("signature", "sentences", "sentences_per_second"),
    ]
    (validation,) = metrics(toy_run, "valid")
    for key in ("loss", "nll_loss", "ppl", "bleu"):
        assert scores[key] == pytest.approx(validation[key], rel=1e-6)
    assert 5 < scores["bleu"] < 100

    output = in_process("translate", "--path", toy_run, "--input", toy / "valid.de").stdout
    command = [sys.executable, "-m", "sacrebleu", toy / "valid.en", "-m", "bleu", "chrf", "-w", "6"]
    done = subprocess.run(command, input=output, capture_output=True, text=True, check=True)
    bleu, chrf = json.loads(done.stdout)
    assert (bleu["score"], chrf["score"]) == pytest.approx((scores["bleu"], scores["chrf"]))
    assert bleu["signature"] == scores["signature"]


def test_the_data_of_training_is_the_default_and_the_tokeniser_is_in_the_signature(toy_run):
    assert evaluate("--path", toy_run)["sentences"] == 12
    assert (
        "tok:none"
        in in_process("evaluate", "--path", toy_run, "--sacrebleu-tokenizer", "none").stdout
    )


def test_one_right_line_of_three_and_empty_sides(toy_run, tmp_path):
    (tmp_path / "test.de").write_text("a b c d e f\n\nb c d\n")
    model = ["--path", toy_run, "--min-len", 4]  # BLEU needs four words.
    output = in_process("translate", *model, "--input", tmp_path / "test.de").stdout
    (tmp_path / "test.en").write_text(f"{output.splitlines()[0]}\nA B C\n\n")
    scores = evaluate(tmp_path, *model)
    assert scores["sentences"] == 3 and 0 < scores["bleu"] < 100 and math.isfinite(scores["loss"])

    for name in ("test.de", "test.en"):
        (tmp_path / name).write_text("\n")
    assert evaluate(tmp_path, "--path", toy_run)["bleu"] == 0


def test_a_missing_or_empty_split_is_refused(toy, toy_run, tmp_path):
    assert "dev" in in_process("evaluate", toy, "--path", toy_run, "--split=dev", status=2).stderr
    for name in ("test.de", "test.en"):
        (tmp_path / name).touch()
    assert "test" in in_process("evaluate", tmp_path, "--path", toy_run, status=2).stderr


def test_the_average_is_the_mean_and_is_a_model(toy, toy_run, tmp_path):
    names = [f"checkpoint{epoch}" for epoch in (10, 11, 12)]
    output = tmp_path / "mean.safetensors"
    in_process("average", *(toy_run / f"{name}.safetensors" for name in names), "--output", output)
    parts, mean = [tensors(toy_run, name) for name in names], tensors(tmp_path, "mean")
    expected = {key: sum(part[key] for part in parts) / 3 for key in parts[0] if "model/" in key}
    torch.testing.assert_close(mean, expected)
    assert evaluate(toy, "--path", output)["bleu"] > 0


def test_different_models_are_not_averaged(toy, toy_run, tmp_path):
    other = shutil.copytree(toy, tmp_path / "other")
    (other / "train.de").write_text((other / "train.de").read_text().replace("a", "z"))
    in_process("train", other, *TOY, "--max-update", 1, "--save-dir", tmp_path / "run")
    done = in_process("average", toy_run, tmp_path / "run", "--output", tmp_path / "out", status=2)
    assert "differ in vocabulary" in done.stderr and not (tmp_path / "out").exists()
