"""Installs as users make them, away from the clone. `make test-install` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = "huggingface,ctranslate2,parquet,plot"


@pytest.mark.parametrize("extras", ["", EXTRAS])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_an_extra_works_or_is_named(source, extras, tmp_path):
    def run(*words, status=0):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, encoding="utf-8")
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    # The URL gives the last commit. Older releases of pip want a host in it.
    url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", os.environ.get("TORCH", "torch"), f"pipetrain[{extras}] @ {url}")

    shown = run("venv/bin/pipetrain", "train", "--config", "demo.yaml")
    assert float(re.findall(r"best_bleu ([\d.]+)", shown)[-1]) >= 80
    for name in ("huggingface", "ctranslate2"):
        export = ["export", "--path", "checkpoints/demo", "--format", name, "--output", name]
        shown = run("venv/bin/pipetrain", *export, status=0 if extras else 2)
        assert (tmp_path / name).exists() if extras else f'pip install ".[{name}]"' in shown
