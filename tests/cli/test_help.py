"""What --help opens with: examples that the real parser takes, and the commonest flags."""

import importlib
import re
import shlex

import pytest

from pipetrain.cli import flags
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.run_settings import RunSettings
from tests.command import in_process

HELPS = [pytest.param([], id="pipetrain"), *(pytest.param([name], id=name) for name in COMMANDS)]


@pytest.mark.parametrize("command", HELPS)
def test_every_example_parses(command, monkeypatch, tmp_path):
    # The defaults of a run would come from its corpus, or from a model on the hub.
    monkeypatch.setattr(flags, "run_settings", lambda asked, *_, **__: RunSettings(asked.config()))
    monkeypatch.chdir(tmp_path)
    text = in_process(*command, "--help").stdout.replace("\\\n", "")
    examples = re.findall(r"^  # .*\n  pipetrain (.*)", text, re.MULTILINE)
    assert 2 <= len(examples) <= 4
    for name, *arguments in map(shlex.split, examples):
        assert command in ([], [name])
        module = importlib.import_module(f"pipetrain.cli.{name}")
        flags.parse_arguments(COMMANDS[name], module.add_arguments, arguments)


@pytest.mark.parametrize("command", HELPS)
def test_it_opens_with_the_examples_and_fits_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = in_process(*command, "--help").stdout.splitlines()
    headings = [line for line in lines if re.fullmatch(r"\S.*:", line)]
    assert headings[:2] == ["Examples:", "What most people need:" if command else "Commands:"]
    assert [line for line in lines if len(line) > 80] == []
