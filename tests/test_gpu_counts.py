"""The benchmark that counts on the simulated GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, Path(__file__).parents[1] / "benchmarks/gpu_counts.py"]


def test_it_is_skipped_with_the_reason_where_the_simulator_cannot_be_built(tmp_path):
    no_compiler = os.environ | {"PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.check_output(COMMAND, env=no_compiler, text=True)
    assert printed.startswith("skipped: the simulated GPU needs")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.simulated
def test_every_count_meets_its_target():
    done = subprocess.run(COMMAND, capture_output=True, text=True)
    assert done.returncode == 0 and "| yes |" in done.stdout, done.stdout + done.stderr
