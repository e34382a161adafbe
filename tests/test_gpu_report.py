"""What the report does with its steps. The steps themselves need a GPU."""

import subprocess
import sys
import time
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_a_step_that_fails_or_hangs_is_reported_and_the_next_still_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_report import write_report

    plan = [("A", 20, ["sh", "-c", "echo no; exit 3"]), ("B", 1, ["sleep", 600])]
    plan.append(("C", 60, ["echo", "yes"]))
    assert not write_report(tmp_path / "report", plan, time.monotonic() + 60)
    lines = (tmp_path / "report").read_text().splitlines()
    assert [line for line in lines if line and "````" not in line] == [
        *("## A: failed with status 3", "no", "## B: stopped after 1 s", "## C: passed", "yes")
    ]


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, BENCHMARKS / "gpu_report.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "finds no GPU" in done.stderr
    assert not any(tmp_path.iterdir())
