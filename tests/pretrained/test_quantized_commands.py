"""--quantize through the command line."""

import json
import shutil

import pytest
import torch

from tests.command import in_process
from tests.pretrained.test_commands import SPLIT
from tests.pretrained.test_tuning import LORA, changed, tune  # noqa: F401
from tests.toy import history, tensors

NF4 = ["--quantize", "nf4"]


def evaluate(model, *flags):
    flags = ["--path", model, "--split", "valid", "--json", *flags]
    return json.loads(in_process("evaluate", *flags).stdout)


def test_a_run_resumes_decodes_as_it_validated_and_exports_its_originals(tune, saved, tmp_path):  # noqa: F811
    base = shutil.copytree(saved("flan-t5"), tmp_path / "base")
    flags = [*LORA, *NF4, *SPLIT, "--lr", 0.02, "--dropout", 0.1, "--add-tokens", "ж"]
    flags += ["validation.eval_bleu=true"]
    unbroken = tune(base, *flags, "--max-update", 4, name="unbroken")
    tune(base, *flags, "--max-update", 2)
    shutil.rmtree(base)
    run = tune(base, *flags, "--max-update", 4)
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)
    assert all("embedding" in key or "output" in key for key in changed(run, saved("flan-t5")))

    last, valid = run / "checkpoint_last.safetensors", history(run, "valid")[-1]
    scores = evaluate(last)
    assert [scores["loss"], scores["bleu"]] == pytest.approx([valid["loss"], valid["bleu"]], 1e-5)
    assert evaluate(last, "--quantize", "none")["loss"] != pytest.approx(valid["loss"], 1e-4)
