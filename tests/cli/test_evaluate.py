"""`evaluate` and `average`, against validation and the sacrebleu command."""

import json
import math
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from sacrebleu.tokenizers import tokenizer_spm

from tests.command import in_process, metrics
from tests.toy import TOY, contents, tensors, write_toy


def evaluate(*args):
    return json.loads(in_process("evaluate", *args, "--json").stdout)


def test_validation_evaluate_and_the_sacrebleu_command_agree(toy, toy_run):
    scores = evaluate(toy, "--path", toy_run, "--split", "valid")
    assert list(scores) == [
        *("loss", "nll_loss", "ppl", "bleu", "chrf", "length_ratio"),
        *("signature", "chrf_signature", "sentences", "sentences_per_second"),
        *("sources_in_training", "references_in_training"),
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


def untimed(row):
    return {key: value for key, value in row.items() if key != "sentences_per_second"}


def test_several_splits_or_a_pair_of_files_and_their_hypotheses(toy, toy_run, tmp_path):
    flags = ["--path", toy_run, "--output", tmp_path / "{split}.txt", "--json"]
    printed = in_process("evaluate", *flags, "--split", "valid,test").stdout.splitlines()
    for name, row in zip(["valid", "test"], map(json.loads, printed), strict=True):
        files = ["--path", toy_run, "--input", toy / f"{name}.de"]
        alone = evaluate(*files, "--reference", toy / f"{name}.en")
        assert untimed(row) == untimed(alone) | {"subset": name}
        assert (tmp_path / f"{name}.txt").read_text() == in_process("translate", *files).stdout


def test_lower_case_and_a_tokeniser_that_is_downloaded(toy, toy_run, tmp_path, monkeypatch):
    (tmp_path / "lower").write_text((toy / "test.en").read_text().lower())
    flags = ["--path", toy_run, "--input", toy / "test.de", "--reference", tmp_path / "lower"]
    cased, lowered = evaluate(*flags), evaluate(*flags, "--sacrebleu-lowercase")
    assert cased["bleu"] == 0 and lowered["bleu"] == evaluate("--path", toy_run)["bleu"] > 0
    assert "case:lc" in lowered["signature"]

    handler = partial(
        SimpleHTTPRequestHandler, directory=Path(__file__).parents[1] / "data/format_2"
    )
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
        for name, file in [("flores101", "missing"), ("flores200", "sentencepiece.model")]:
            url = f"http://127.0.0.1:{server.server_port}/{file}"
            monkeypatch.setitem(tokenizer_spm.SPM_MODELS[name], "url", url)
        error = in_process("evaluate", *flags, "--sacrebleu-tokenizer=flores101", status=2).stderr
        found = evaluate(*flags, "--sacrebleu-tokenizer", "flores200")
        server.shutdown()
    assert f"save it as {tmp_path / 'models/missing'}" in error
    assert "tok:flores200" in found["signature"]


def test_the_paired_test_is_that_of_the_sacrebleu_command(toy, toy_run, train, tmp_path):
    train("--bpe", "sentencepiece", "--max-epoch", 10, "--validate-interval", 10, "--dropout", 0)
    saved = [tmp_path / "baseline", tmp_path / "model"]
    alone = evaluate(toy, "--path", tmp_path / "run", "--output", saved[0])
    found = evaluate("--path", toy_run, "--baseline", tmp_path / "run", "--output", saved[1])
    assert (found["baseline_bleu"], found["baseline_chrf"]) == (alone["bleu"], alone["chrf"])
    command = [sys.executable, "-m", "sacrebleu", toy / "test.en", "-i", *saved]
    command += ["-m", "bleu", "chrf", "--paired-bs", "-f", "text"]
    table = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    ours = [f"{found[key]:.4f}" for key in ("p_value", "chrf_p_value")]
    assert ours == re.findall(r"\(p = ([\d.]+)\)", table)

    itself = in_process("evaluate", "--path", toy_run, "--baseline", toy_run).stdout
    assert f"baseline | bleu {found['bleu']:.2f}, p = 1.0000" in itself


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input test.de", "go together"),
        ("--input test.de --reference test.en --split valid", "Keep one"),
        ("--input train.de --reference test.en", "has 72 lines"),
        ("--input empty --reference empty", "is empty"),
        ("--input test.de --reference mine --output mine", "is an input"),
        (". --output valid.en", "is an input"),
        (". --split valid,test --output out", "{split}"),
        (". --split train --baseline RUN --output out", "at most 50"),
        (". --baseline missing --output out", "missing does not exist"),
    ],
)
def test_refusals_change_nothing(flags, message, toy, toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(toy, tmp_path / "text"))
    monkeypatch.setattr("pipetrain.evaluation.metrics.MOST_COMPARED", 50)
    shutil.copy("test.en", "mine")
    Path("empty").touch()
    before, flags = contents(folder), [toy_run if word == "RUN" else word for word in flags.split()]
    assert message in in_process("evaluate", "--path", toy_run, *flags, status=2).stderr
    assert contents(folder) == before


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


def test_subwords_that_came_segmented_are_joined(train, tmp_path):
    data = write_toy(tmp_path / "toy")
    for path in data.glob("*.en"):
        path.write_text(re.sub("([A-D]) ", r"\1@@ ", path.read_text()))
    train("--max-epoch", 3, "--validate-interval", 3, data=data)
    model, text = ["--path", tmp_path / "run"], ["--input", data / "test.de"]
    joined = evaluate(*model, "--remove-bpe")["chrf"]
    assert evaluate(*model)["chrf"] == joined != evaluate(*model, "--remove-bpe", "none")["chrf"]
    assert "@@" not in in_process("translate", *model, *text).stdout
    assert "@@" in in_process("generate", data, *model, "--max-len-b", 5).stdout


def test_a_table_holds_both_sides(toy, toy_run, tmp_path):
    sides = [(toy / f"test.{lang}").read_text().splitlines() for lang in ("de", "en")]
    rows = [json.dumps({"to": en, "from": de}) for de, en in zip(*sides, strict=True)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    table = ["--path", toy_run, "--input", tmp_path / "pairs.jsonl", "--columns"]
    assert untimed(evaluate(*table, "from,to")) == untimed(evaluate("--path", toy_run))
    plain = in_process("translate", "--path", toy_run, "--input", toy / "test.de").stdout
    assert in_process("translate", *table, "from").stdout == plain
    assert len(in_process("score", *table, "from,to").stdout.splitlines()) == len(rows)
