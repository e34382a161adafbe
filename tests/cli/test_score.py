"""`score`. Its numbers are compared with fairseq's in tests/fairseq/test_generate.py."""

import json
import math

import pytest

from tests.command import in_process, pipetrain


@pytest.fixture
def score(toy_run, tmp_path):
    def run(sources, targets, *flags, status=0):
        (tmp_path / "de").write_text(sources)
        (tmp_path / "en").write_text(targets)
        files = ["--input", tmp_path / "de", "--reference", tmp_path / "en"]
        return in_process("score", "--path", toy_run, *files, *flags, status=status)

    return run


def rows(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_the_scores_add_up_to_the_loss_on_any_backend(toy, toy_run):
    flags = ["--path", toy_run, "--reference", toy / "test.en", "--cpu"]
    found = rows(in_process("score", *flags, "--input", toy / "test.de"))
    targets = (toy / "test.en").read_text().splitlines()
    assert [row["tokens"] for row in found] == [len(line.split()) + 1 for line in targets]
    bits = -sum(row["logprob"] for row in found) / sum(row["tokens"] for row in found) / math.log(2)
    (loss,) = rows(in_process("evaluate", toy, "--path", toy_run, "--json"))
    assert bits == pytest.approx(loss["nll_loss"], rel=1e-5)

    flags += ["--pipeline-backend", "native", "--pipeline-devices", "0,1", "--batch-size", 3]
    piped = pipetrain("score", *flags, "--input", "-", stdin=(toy / "test.de").read_text())
    assert rows(piped) == [pytest.approx(row, rel=1e-4) for row in found]


def test_blank_and_over_long_lines_keep_their_places(score):
    long = "a " * 2000
    done = score(f"a b c\n\na\na\n{long}\na b c\n", f"A B C\nA\n\n{long.upper()}\nA\nA B C\n")
    first, *middle, last = rows(done)
    assert first == pytest.approx(last) and [row["tokens"] for row in middle] == [2, 1, 2001, 2]
    assert [row["logprob"] is None for row in middle] == [False, False, True, False]
    assert "line 4 has 2,001 tokens" in done.stderr and "line 5 has 2,001 tokens" in done.stderr
    assert score("", "").stdout == ""


def test_files_of_unequal_length_are_refused_and_no_input_is_replaced(score, tmp_path):
    done = score("a\nb\nc\n", "A\n", status=2)
    assert "has 3 lines" in done.stderr and not done.stdout
    assert "is an input" in score("a\n", "A\n", "--output", tmp_path / "en", status=2).stderr
    assert (tmp_path / "en").read_text() == "A\n"
