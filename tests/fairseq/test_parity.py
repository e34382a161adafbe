"""pipetrain's numbers against those that fairseq computed for fixtures/."""

import json

import pytest
import torch
from safetensors.torch import load_file

from pipetrain.interop.fairseq.checkpoint import read_fairseq
from tests.command import in_process, metrics
from tests.fairseq.parity import FIXTURES, assert_same_updates, evaluate, train
from tests.tiny import whole

CASES = {
    name: json.loads((FIXTURES / f"{name}.json").read_text("utf-8"))
    for name in (
        *("post_norm", "pre_norm_joined", "unequal_untied", "pipelined"),
        *("bart", "mbart", "truncating", "pipelined_learned"),
    )
}
# Every split puts the tied weights, and the readers of the encoder's output, on different lanes.
SPLITS = {
    "post_norm": "--pipeline-balance 2,3,1,1 --pipeline-devices 0,1,0,2",
    "pre_norm_joined": "--pipeline-balance 1,3,1,2 --pipeline-devices 0,1,2,3",
    "unequal_untied": "--pipeline-balance 3,2,3 --pipeline-devices 0,1,0",
    "pipelined": "--pipeline-balance 2,3,2 --pipeline-devices 0,1,2",
    "bart": "--pipeline-balance 1,2,2,1 --pipeline-devices 0,1,2,3",
    "mbart": "--pipeline-balance 2,2,2 --pipeline-devices 0,1,2",
    "truncating": "--pipeline-balance 3,2,1 --pipeline-devices 0,1,0",
    "pipelined_learned": "--pipeline-balance 1,3,2 --pipeline-devices 0,1,2",
}
BLEU = "--beam 4 --max-len-a 1.2 --max-len-b 3 --remove-bpe --detok moses"

split_and_unsplit = pytest.mark.parametrize("split", [False, True], ids=["unsplit", "split"])


def having(part):
    return [name for name, case in CASES.items() if part in case]


def files(name):
    return FIXTURES / CASES[name]["data"], FIXTURES / f"{name}.pt"


def placement(name, split):
    return SPLITS[name].split() if split else []


@split_and_unsplit
@pytest.mark.parametrize(
    ("name", "trace", "start"),
    [(name, "finetuned", "--finetune-from-model") for name in CASES]
    + [(name, "resumed", "--restore-file") for name in having("resumed")],
)
def test_training_follows_fairseq(name, trace, start, split, tmp_path):
    data, model = files(name)
    expected = CASES[name][trace]
    flags = [*expected["flags"].split(), start, model, "--disable-validation", "--no-save"]
    if split:
        flags += [*SPLITS[name].split(), "--pipeline-chunks", 3]
    elif name.startswith("pipelined"):
        flags += ["--pipeline-balance", 7 if name == "pipelined" else 6, "--pipeline-devices", "0"]
        flags += ["--pipeline-chunks", 1]
    assert_same_updates(train(data, tmp_path, *flags), expected["updates"], loss=1e-5, gnorm=1e-4)


@split_and_unsplit
@pytest.mark.parametrize("name", having("valid"))
def test_evaluation_gives_fairseqs_loss_and_bleu(name, split):
    data, model = files(name)
    flags = [*BLEU.split(), *placement(name, split)]
    found, expected = (
        evaluate(data, "--path", model, "--split", "valid", *flags),
        CASES[name]["valid"],
    )
    assert found["sentences"] == expected["nsentences"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert found["nll_loss"] == pytest.approx(expected["nll_loss"], abs=1e-5)
    assert round(found["bleu"], 2) == expected["bleu"]


def test_a_checkpoint_brings_its_bleu_settings():
    data, model = files("post_norm")
    found = evaluate(data, "--path", model, "--split", "valid")
    assert round(found["bleu"], 2) == CASES["post_norm"]["valid"]["bleu"]


def test_evaluation_can_be_told_whether_to_cut_sources():
    data, model = files("truncating")
    cut, uncut = (
        evaluate(data, "--path", model, "--split", "valid", flag)["loss"]
        for flag in ("--truncate-source", "data.truncate_source=false")
    )
    assert cut == pytest.approx(CASES["truncating"]["valid"]["loss"], abs=1e-5)
    assert abs(cut - uncut) > 0.01  # That loss leaves the long pairs out.


@pytest.mark.parametrize(("decoding", "split"), [(0, False), (1, True)])
@pytest.mark.parametrize("name", having("decodings"))
def test_translations_are_fairseqs(name, decoding, split):
    data, model = files(name)
    expected = CASES[name]["decodings"][decoding]
    flags = [
        *expected["flags"].split(),
        "--remove-bpe",
        "--detok",
        "space",
        *placement(name, split),
    ]
    output = in_process("translate", data, "--path", model, "--input", FIXTURES / "test.de", *flags)
    assert output.stdout.splitlines() == expected["hypotheses"]


def test_validation_while_training_gives_fairseqs_loss_and_bleu(tmp_path):
    data, model = files("post_norm")
    case = CASES["post_norm"]
    flags = f"{case['finetuned']['flags']} {SPLITS['post_norm']} --eval-bleu {BLEU}".split()
    # The first update's rate is 0, so the weights stay as they are.
    flags += ["--warmup-init-lr", 0, "--max-update", 1, "--finetune-from-model", model]
    train(data, tmp_path, *flags)
    [found] = metrics(tmp_path, "valid")
    assert found["loss"] == pytest.approx(case["valid"]["loss"], abs=1e-5)
    assert round(found["bleu"], 2) == case["valid"]["bleu"]


def test_averaging_fairseq_checkpoints(tmp_path):
    data, model = files("post_norm")
    state = torch.load(model, weights_only=False)
    paths = [tmp_path / "smaller.pt", tmp_path / "larger.pt"]
    for path, factor in zip(paths, (0.5, 1.5), strict=True):
        scaled = {key: tensor * factor for key, tensor in state["model"].items()}
        torch.save(state | {"model": scaled}, path)
    mean = tmp_path / "mean.safetensors"
    in_process("average", *paths, "--output", mean)

    weights = whole(read_fairseq(model).weights)
    stored = load_file(mean)
    torch.testing.assert_close({key: stored[key] for key in weights}, weights)
    found = evaluate(data, "--path", mean, "--split", "valid")
    assert found["loss"] == pytest.approx(CASES["post_norm"]["valid"]["loss"], abs=1e-5)


def test_dictionaries_of_another_size_are_refused():
    _, model = files("post_norm")
    message = in_process("evaluate", FIXTURES / "joined", "--path", model, status=2).stderr
    assert "168" in message
    assert "104" in message
