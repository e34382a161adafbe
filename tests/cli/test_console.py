"""What a person sees on a terminal of 80 columns, and what a log file gets instead."""

import re
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wcwidth import width

from pipetrain.system.terminal import fold_command
from tests.command import in_process, metrics
from tests.terminal import in_terminal
from tests.toy import TOY


def test_a_default_run_has_one_bar_short_lines_and_the_next_command(toy, tmp_path):
    run = tmp_path / ("a folder's long name " * 4)
    flags = ["-s", "de", "-t", "en", "--max-epoch", 8, "--batch-size", 16, "--save-dir", run]
    screen = in_terminal("train", toy, *flags, "--metrics", "bleu,chrf,chrf++,ter")
    assert not screen.wrapped

    bars = re.findall(r"epoch (\d) +\d+%\|.*?\| (\d+)/(\d+), [\d:]+ left", "\n".join(screen.drawn))
    rows = metrics(run, "valid")
    assert {int(total) for _, _, total in bars} == {rows[-1]["num_updates"]}
    assert len({epoch for epoch, _, _ in bars}) > 1 and "%|" not in screen.text
    updates = [int(update) for _, update, _ in bars]
    assert updates == sorted(updates)
    assert any("validating" in text for text in screen.drawn)

    for row in rows:
        line = f"valid, update {row['num_updates']}: loss {row['loss']:.3f}, bleu {row['bleu']:.2f}"
        assert line in screen.text
    assert f"best bleu {rows[-1]['best_bleu']:.2f} after update" in screen.text
    assert "checkpoint_best.safetensors" in screen.text.replace("\n  ", "")
    assert "nll_loss" not in screen.text and "| nll_loss" in (run / "train.log").read_text()

    commands = screen.text.partition("next:\n")[2].replace("\\\n", "").splitlines()
    translate, report = (shlex.split(command)[1:] for command in commands)
    assert len(in_process(*translate, "--input", toy / "test.de").stdout.splitlines()) == 12
    assert "bleu" in in_process(*report).stdout.lower()


def test_a_run_without_an_end_counts_updates_and_says_how_to_resume(toy, tmp_path):
    flags = [*TOY, "--save-dir", "run", "--eval-bleu", "--eval-bleu-print-samples"]
    screen = in_terminal("train", toy, *flags, cwd=tmp_path, interrupt_at="valid, up", status=130)
    assert not screen.wrapped and screen.text.endswith("the same command resumes the run")
    assert any(re.match(r"epoch 1, update \d, 00:\d\d so far", text) for text in screen.drawn)


def test_scores_and_errors_fit_too(toy_run):
    screen = in_terminal("evaluate", "--path", toy_run, "--baseline", toy_run)
    assert not screen.wrapped and "BLEU signature" in screen.text
    screen = in_terminal("train", "--metrics", "漢字" * 30, status=2)
    assert not screen.wrapped and screen.text.startswith("error: --metrics has")
    path = "some/folders/that/make/a/long/path/to/no/model/at/all/but/fit/on/one/line"
    assert path in in_terminal("report", path, status=2).text


def test_log_format_simple_gives_a_terminal_fairseqs_lines(toy, tmp_path):
    flags = [*TOY, "--max-update", 2, "--log-format", "simple", "--save-dir", tmp_path]
    screen = in_terminal("train", toy, *flags, columns=250)
    assert "epoch 001 | valid | loss" in screen.text and "%|" not in "".join(screen.drawn)


def test_a_log_that_is_no_terminal_keeps_fairseqs_lines(train):
    log = train("--max-update", 2, "--eval-bleu")
    assert re.search(r"epoch 001 \| valid \| loss .* \| bleu .* \| num_updates 2 ", log)
    assert log.endswith("done after update 2: reached --max-update 2\n") and "\r" not in log


@pytest.mark.parametrize("limit", [20, 80])
@settings(max_examples=25)
@given(st.lists(st.text("ab '\"\\$*;é漢", max_size=120), min_size=1, max_size=3))
def test_a_folded_command_fits_and_means_the_same_to_a_shell(limit, words):
    command = fold_command(["printf", "%s\\n", *words], limit)
    assert max(map(width, command.splitlines())) <= limit
    printed = subprocess.run(["sh", "-c", command], capture_output=True, encoding="utf-8").stdout
    assert printed.splitlines() == words


def test_the_best_checkpoint_is_named_only_if_it_has_the_best_score(train):
    assert re.search(r"best loss .* after update 9, in .*checkpoint_best", train("--max-epoch", 1))
    assert re.search(r"best loss .* after update 27\n", train("--max-epoch", 3, "--no-save"))
