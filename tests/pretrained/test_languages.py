"""One pretrained model, fine-tuned in several directions."""

import json

import pytest

from tests.command import in_process, metrics
from tests.pretrained.made_up import save_model
from tests.toy import corpora, write_toy

FLAGS = ["--cpu", "--batch-size", 8, "--max-update", 2, "--beam", 2, "--max-len-b", 6]


def both_ways(folder):
    ways = [("de", "en"), ("en", "de")]
    return corpora([{"path": str(folder), "source_lang": s, "target_lang": t} for s, t in ways])


@pytest.mark.parametrize("kind", ["nllb", "t5"])
def test_each_direction_is_validated_as_it_is_evaluated(kind, saved, toy, tmp_path):
    tasks = {
        f"translation_{way}": {"prefix": p} for way, p in [("de_to_en", "a: "), ("en_to_de", "b: ")]
    }
    base = (
        saved(kind)
        if kind == "nllb"
        else save_model(kind, tmp_path / "base", changes={"task_specific_params": tasks})
    )
    run = ["--finetune-from-model", base, "--save-dir", tmp_path / "run", "--eval-bleu"]
    in_process("train", both_ways(toy), *FLAGS, *run, "--best-checkpoint-metric", "chrf")
    for row, target in zip(metrics(tmp_path / "run", "valid")[-2:], ["en", "de"], strict=True):
        flags = ["--split", "valid", "--json", "-t", target]  # The source follows from it.
        last = tmp_path / "run" / "checkpoint_last.safetensors"
        scores = json.loads(in_process("evaluate", toy, "--path", last, *flags).stdout)
        assert [row["loss"], row["chrf"]] == pytest.approx([scores["loss"], scores["chrf"]])


def test_one_prefix_for_two_target_languages_is_refused(saved, tmp_path):
    run = ["--finetune-from-model", saved("bart"), "--save-dir", tmp_path / "run"]
    run += ["--source-prefix", "a: "]
    done = in_process("train", both_ways(write_toy(tmp_path)), *FLAGS, *run, status=2)
    assert "tells en and de" in done.stderr
