"""--scorer, with commands that work, fail, hang or print nonsense."""

import json
import shlex
import sys
from statistics import fmean

import pytest
import torch

from pipetrain.evaluation.scorer import run_scorer
from tests.command import in_process, metrics, pipetrain
from tests.toy import TOY, history, tensors

SHARED_WORDS = """
for source, hypothesis, reference in zip(*sides, strict=True):
    assert source.upper() == reference
    print(-1 / (1 + len(set(hypothesis.split()) & set(reference.split()))))
"""


def scorer(folder, body=SHARED_WORDS):
    """Return a command whose script has the three files' lines as `sides`."""
    script = folder / "my metric; $HOME.py"
    script.write_text(
        "import os, signal, sys, time\n"
        "paths = [word.rpartition('=')[2] for word in sys.argv[1:]]\n"
        f"sides = [open(path, encoding='utf-8').read().splitlines() for path in paths]\n{body}"
    )
    words = [sys.executable, "-S", str(script), "{sources}", "--mt={hypotheses}", "{references}"]
    return shlex.join(words)


def test_the_scorer_is_reported_and_picks_the_best(train, tmp_path):
    flags = ["--scorer", scorer(tmp_path)]
    train(*flags, "--best-checkpoint-metric", "scorer", "--max-epoch", 4)
    scores = [row["scorer"] for row in metrics(tmp_path / "run", "valid")]
    flags += ["--split", "valid", "--sentence-scores", tmp_path / "lines", "--json"]
    row = json.loads(in_process("evaluate", "--path", tmp_path / "run", *flags).stdout)
    lines = list(map(json.loads, (tmp_path / "lines").read_text().splitlines()))
    words = ([set(line[side].split()) for side in ("hypothesis", "reference")] for line in lines)
    expected = [-1 / (1 + len(hypothesis & reference)) for hypothesis, reference in words]
    assert [line["scorer"] for line in lines] == expected
    assert row["scorer"] == fmean(expected) == max(scores) > min(scores)


def test_a_checkpoint_neither_holds_nor_runs_the_command(train, tmp_path):
    command, run = scorer(tmp_path), tmp_path / "run"
    train("--scorer", command, "--best-checkpoint-metric", "scorer", "--max-epoch", 1)
    assert all(b"my metric" not in path.read_bytes() for path in run.glob("*.safetensors"))
    assert "scorer" not in json.loads(in_process("evaluate", "--path", run, "--json").stdout)
    resume = ["train", "--save-dir", run, "--max-epoch"]
    assert "Give it again" in in_process(*resume, 2, status=2).stderr
    assert "scored again" not in in_process(*resume, 2, "--config", run / "config.yaml").stderr
    assert "scored again" in in_process(*resume, 3, "--scorer", f"env {command}").stderr
    in_process(*resume, 4, "validation.scorer=null", "--best-checkpoint-metric", "loss")
    assert "scorer" not in metrics(run, "valid")[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('no model here')", "exited with status 1. It said:\n  no model here"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("print('Loading...')", "printed 'Loading...' on line 1"),
        ("print('1\\nnan\\n1')", "printed 'nan' on line 2"),
        ("print('1\\n\\n1')", "printed '' on line 2"),
        ("print(0.5)", "printed 1 number(s) for 3 translations"),
        ("pass", "printed 0 number(s)"),
        ("os.write(1, b'\\xff\\xfe')", "on line 1"),
        ("while True: print(1)", "far more than 3 numbers"),
    ],
)
def test_a_broken_scorer_is_refused_before_any_training(body, message, train, tmp_path):
    assert message in train("--scorer", scorer(tmp_path, body), "--max-epoch", 1, status=2)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-metric {hypotheses}", "cannot start no-such-metric"),
        ("cat {hypotheses} | wc", "is run with no shell"),
        ("cat 'a {hypotheses}", "no closing quotation"),
        ("cat {hypothesis}", "does not name the file"),
    ],
)
def test_a_wrong_command_is_refused(command, message, toy_run):
    assert (
        message in in_process("evaluate", "--path", toy_run, "--scorer", command, status=2).stderr
    )


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("sys.exit('out of memory')", 1, "out of memory"),
        ("print('NaN')", 1, "printed 'NaN'"),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)", 143, "stopped by SIGTERM"),
    ],
)
def test_a_scorer_that_breaks_later_costs_no_training(fault, status, message, train, tmp_path):
    flags = ["--scorer", scorer(tmp_path), "--max-update", 7, "--validate-interval-updates", 4]
    train(*flags, name="unbroken")
    scorer(tmp_path, f"if len(sides[0]) > 3: {fault}\n{SHARED_WORDS}")
    assert message in train(*flags, status=status)
    scorer(tmp_path)
    assert "after update 4" in train(*flags)
    actual, expected = tensors(tmp_path / "run"), tensors(tmp_path / "unbroken")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


def test_evaluate_keeps_its_translations_when_the_scorer_breaks(toy_run, tmp_path):
    command = scorer(tmp_path, f"assert len(sides[0]) == 3\n{SHARED_WORDS}")
    flags = [
        "--scorer",
        command,
        "--output",
        tmp_path / "out",
        "--sentence-scores",
        tmp_path / "no",
    ]
    assert "AssertionError" in in_process("evaluate", "--path", toy_run, *flags, status=1).stderr
    assert len((tmp_path / "out").read_text().splitlines()) == 12 and not (tmp_path / "no").exists()


def test_any_text_reaches_the_scorer_as_one_line(tmp_path):
    lines = ["a\rb", "c\u2028d", "", "$(ls) {references} \U0001f642"]
    command = scorer(tmp_path, "for line in sides[1]: print(len(line), end='\\r\\n')")
    assert run_scorer(command, lines, lines, lines) == list(map(len, lines))


@pytest.mark.slow
def test_ranks_save_together_when_the_scorer_breaks(toy, tmp_path):
    body = f"assert 'RANK' not in os.environ and len(sides[0]) == 3\n{SHARED_WORDS}"
    flags = ["--pipeline-backend", "native", "--pipeline-balance", "3,3", "--pipeline-devices=0,1"]
    flags += ["--scorer", scorer(tmp_path, body), "--max-update", 4, "--save-dir", tmp_path / "run"]
    log = pipetrain("train", toy, *TOY, *flags, status=1).stderr
    assert log.count("--scorer exited") == 1 and tensors(tmp_path / "run")
