"""Installs as users make them, away from the clone. `make test-install` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.toy import write_toy

ROOT = Path(__file__).parents[2]


def run(command, folder, status=0):
    """Run a line of shell with the folder's environment, and return all that it printed."""
    environment = os.environ | {"PATH": f"{folder / 'venv/bin'}:{os.defpath}", "PYTHONPATH": ""}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == status, (command, done.stderr)
    return done.stdout + done.stderr


def install(source, extras, folder):
    # The URL gives the last commit. Older releases of pip want a host in it.
    url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
        url = next(folder.glob("*.whl")).as_uri()
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    packages = [os.environ.get("TORCH", "torch"), f"pipetrain[{extras}] @ {url}"]
    subprocess.run([folder / "venv/bin/pip", "install", "--no-compile", *packages], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_commands_run_as_they_stand(source, tmp_path):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    setup, *commands = (line for line in lines if line and not line.startswith("#"))
    install(source, re.fullmatch(r'pip install "\.\[(.*)\]"', setup)[1], tmp_path)

    without_corpus = blocks[0].count("\n") - 1
    trained, translated, _ = (run(command, tmp_path) for command in commands[:without_corpus])
    assert float(re.findall(r"best bleu ([\d.]+)", trained)[-1]) >= 80
    assert translated.startswith("The dog sees the cat.\n")
    assert "<svg" in (tmp_path / "report.html").read_text()

    write_toy(tmp_path / "corpus", train=16, valid=4)
    for command in commands[without_corpus:]:
        run(command, tmp_path)
    assert "google-t5/t5-small" in (tmp_path / "my-model/README.md").read_text()


def test_without_extras_the_demo_runs_and_each_missing_one_is_named(tmp_path):
    install("wheel", "", tmp_path)
    run("pipetrain train --config demo.yaml --max-update 20", tmp_path)
    assert "parameters" in run("pipetrain report checkpoints/demo", tmp_path)
    run("pipetrain evaluate --path checkpoints/demo --metrics chrf++,ter --mbr 2", tmp_path)
    export = "export --path checkpoints/demo --output model --format"
    for extra, command in {
        "huggingface": f"{export} huggingface",
        "ctranslate2": f"{export} ctranslate2",
        "plot": "report checkpoints/demo --html report.html",
        "rouge": "evaluate --path checkpoints/demo --metrics rouge",
    }.items():
        assert f'pip install ".[{extra}]"' in run(f"pipetrain {command}", tmp_path, status=2)
