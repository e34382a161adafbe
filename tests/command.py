"""Running the real command line from tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "pipetrain"]


def pipetrain(*args, status=0, stdin="", cwd=None, env=None):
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


def metrics(save_dir, event=None):
    lines = (Path(save_dir) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if event in (None, row["event"])]
