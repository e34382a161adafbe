"""What `main` does around a command: statuses, messages, logging and encodings."""

import errno
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipetrain import __version__
from pipetrain.cli import prepare
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.main import main
from pipetrain.errors import RunError, UserError
from tests.command import COMMAND, pipetrain


@pytest.mark.parametrize(
    ("error", "status", "pattern"),
    [
        (UserError("wrong input"), 2, "error: wrong input\n"),
        (RunError("lane 1 froze"), 1, "error: lane 1 froze\n"),
        (OSError(errno.ENOSPC, "No space left", "a.bin"), 1, "error: a.bin: No space left. Make.*"),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), 1, "error: Broken pipe\n"),
        (KeyboardInterrupt(), 130, ""),
        (KeyError("bug"), 1, "Traceback.*KeyError: 'bug'\n"),
    ],
)
def test_failures_become_a_message_and_a_status(error, status, pattern, monkeypatch, capfd):
    def run(args, config):
        raise error

    monkeypatch.setattr(prepare, "run", run)
    assert main(["prepare"]) == status
    assert re.fullmatch(pattern, capfd.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ["note", "warning: careful", "error: broken"]),
        ({"RANK": "0", "SLURM_PROCID": "1"}, ["note", "warning: careful", "error: broken"]),
        ({"RANK": "1"}, ["error: broken"]),
        ({"SLURM_PROCID": "2"}, ["error: broken"]),
    ],
)
def test_only_the_first_rank_logs(environment, expected, monkeypatch, capsys):
    def run(args, config):
        logger = logging.getLogger("pipetrain.anywhere")
        logger.info("note")
        logger.warning("careful")
        logger.error("broken")
        print(*args.argv)
        return 143

    monkeypatch.setattr(prepare, "run", run)
    monkeypatch.setattr(os, "environ", environment)
    assert main(["prepare", "-s", "de"]) == 143
    out, err = capsys.readouterr()
    assert out == "prepare -s de\n"
    assert re.findall(r"^\d\d:\d\d:\d\d (.*)", err, re.MULTILINE) == expected


def test_a_wrong_or_missing_command(capsys):
    assert main(["trian"]) == main([]) == 2
    assert "Did you mean train?" in capsys.readouterr().err


def test_help_and_version_import_no_torch():
    calls = [["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)]
    script = (
        "import sys; from pipetrain.cli.main import main\n"
        f"assert not any(map(main, {calls})); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"pipetrain {__version__}\nusage: pipetrain COMMAND")


def test_print_config_is_utf8_in_any_locale_and_repeats(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    arguments = ["--config", "iwslt.yaml", "usér 数据,a=b", "-s", "no", "--print-config"]
    printed = pipetrain("train", *arguments, cwd=tmp_path, env=ascii_only).stdout
    assert "usér 数据,a=b" in printed
    assert yaml.safe_load(printed)["data"]["source_lang"] == "no"
    (tmp_path / "config.yaml").write_text(printed, encoding="utf-8")
    again = pipetrain("train", "--config", "config.yaml", "--print-config", cwd=tmp_path)
    assert (again.stdout, again.stderr) == (printed, "")
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "--help"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"error: No space left on device\n")
