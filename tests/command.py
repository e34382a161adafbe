"""Running the real command line from tests."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from pipetrain.cli.main import main

COMMAND = [sys.executable, "-m", "pipetrain"]


def pipetrain(*args, status=0, stdin="", cwd=None, env=None):
    """Run the command in a new process, and check its exit status."""
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=600,
    )
    assert done.returncode == status, done.stderr
    if status == 2:
        assert "Traceback" not in done.stderr
    return done


def in_process(*args, status=0):
    """Run the command in this process, which saves the seconds of importing torch."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        exit_status = main([str(arg) for arg in args])
    assert exit_status == status, err.getvalue()
    return subprocess.CompletedProcess(args, exit_status, out.getvalue(), err.getvalue())


def metrics(save_dir, event=None):
    """Return the rows of a run's metrics.jsonl, all of them or those of one event."""
    lines = (Path(save_dir) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if event in (None, row["event"])]
