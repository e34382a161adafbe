"""Real native ranks in which unpickling fails, against one process."""

import json
import sys
from pathlib import Path

import pytest
import torch

from pipetrain.backends.native.launcher import run_ranks
from tests.command import in_process
from tests.toy import TOY, tensors

SMOOTH = [*TOY, "--activation-fn", "gelu", "--pipeline-chunks", 2, "--eval-bleu"]
NATIVE = ["--pipeline-backend", "native", "--pipeline-devices", "0,1"]
FACTORY = ["--model-factory", f"{Path(__file__).with_name('values_model.py')}:build"]


@pytest.mark.slow
def test_training_saving_resuming_and_decoding(toy, tmp_path, monkeypatch, pytestconfig, capfd):
    whole, split, own = (tmp_path / name for name in ("whole", "split", "own"))
    in_process("train", toy, *SMOOTH, "--max-update", 12, "--save-dir", whole)
    in_process("train", toy, *TOY, *FACTORY, "--max-update", 27, "--save-dir", own)
    translate = ["translate", "--cpu", "--input", toy / "test.de", "--path"]
    alternating = ["--pipeline-backend", "native", "--pipeline-devices", "0,1,0"]
    commands = [
        ["train", toy, *SMOOTH, *NATIVE, "--max-update", 4, "--save-dir", split],
        ["train", toy, *SMOOTH, *NATIVE, "--max-update", 12, "--save-dir", split],
        [*translate, whole, *NATIVE, "--output", tmp_path / "whole.en"],
        [*translate, own, *FACTORY, *alternating, "--output", tmp_path / "own.en"],
    ]
    monkeypatch.chdir(pytestconfig.rootpath)
    script = [sys.executable, "-m", "tests.backends.ranks_without_pickle"]
    assert run_ranks([*script, json.dumps(commands, default=str)], 2, 600) == 0

    assert "resuming from" in capfd.readouterr().err
    torch.testing.assert_close(tensors(split), tensors(whole), rtol=0, atol=1e-3)
    assert (tmp_path / "whole.en").read_text() == in_process(*translate, whole).stdout
    expected = in_process(*translate, own, *FACTORY).stdout
    assert (tmp_path / "own.en").read_text() == expected and expected.split()
