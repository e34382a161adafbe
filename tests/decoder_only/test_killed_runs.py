"""A run that is killed without warning resumes bit for bit, wherever the kill finds it."""

import signal
import subprocess
import sys

import pytest
import torch

from tests.command import in_process
from tests.export.decoder_models import save_chat_model
from tests.preference.corpus import write_preferences
from tests.toy import history, tensors

pytestmark = pytest.mark.slow

# Runs a command, and kills it as it is about to call the given function for the nth time.
KILLER = """
import os, pkgutil, signal, sys
from pipetrain.cli.main import main

owner, name, nth, *arguments = sys.argv[1:]
owner, calls = pkgutil.resolve_name(owner), iter(range(1, int(nth)))
function = getattr(owner, name)

def call_or_die(*args, **kwargs):
    if not next(calls, None):
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*args, **kwargs)

setattr(owner, name, call_or_die)
main(arguments)
"""
SAVING = "pipetrain.checkpoints.saving"
MOMENTS = {
    "frozen_file": (SAVING, "write_frozen", 1),
    "first_save": (SAVING, "sync_file", 1),
    "between_best_and_last": (f"{SAVING}:Saver", "_copy", 1),
    "mid_run": ("pipetrain.training.trainer:Trainer", "_finish_update", 4),
    "end": (f"{SAVING}:Saver", "finish", 1),
}
FLAGS = [
    *("-s", "de", "-t", "en", "--cpu", "--lora-rank", 2, "--quantize", "nf4", "--dropout", 0.1),
    *("--pipeline-balance", "2,2,1", "--pipeline-devices", "0,1,0", "--pipeline-chunks", 2),
    *("--batch-size", 8, "--max-update", 6, "--save-interval-updates", 2, "--log-interval", 1),
    "--eval-bleu=false",
]


@pytest.fixture(scope="module", params=["none", "dpo"])
def unbroken(request, tmp_path_factory):
    """Gives a command, and the folder of its run."""
    folder = tmp_path_factory.mktemp(request.param)
    data, base = write_preferences(folder / "data"), save_chat_model("qwen3", folder / "base")
    command = ["train", data, "--finetune-from-model", base, "--preference", request.param, *FLAGS]
    in_process(*command, "--save-dir", folder / "run")
    return command, folder / "run"


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_run_ends_as_the_unbroken_one(moment, unbroken, tmp_path):
    command, expected = [*unbroken[0], "--save-dir", tmp_path], unbroken[1]
    killer = [sys.executable, "-c", KILLER, *map(str, [*MOMENTS[moment], *command])]
    killed = subprocess.run(killer, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    in_process(*command)
    for name in ("checkpoint_last", "checkpoint_best"):
        torch.testing.assert_close(tensors(tmp_path, name), tensors(expected, name), rtol=0, atol=0)
    assert history(tmp_path) == history(expected)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in expected.iterdir()}
