"""One model under other activations, optimisers, schedules and searches, against fairseq."""

import json

import pytest
import torch

from pipetrain.schema import OptimizationConfig
from pipetrain.training.learning_rates import learning_rate
from tests.command import in_process
from tests.fairseq.parity import FIXTURES, assert_same_updates, train
from tests.toy import tensors

VARIANTS = json.loads((FIXTURES / "variants.json").read_text("utf-8"))
DATA, MODEL = FIXTURES / "joined", FIXTURES / "pre_norm_joined.pt"
SPLIT = ["--pipeline-balance", "1,3,1,2", "--pipeline-devices", "0,1,2,3", "--pipeline-chunks", 3]
TOLERANCES = {"loss": 1e-5, "gnorm": 1e-4}


def after(marker):
    return lambda case: case["flags"].rpartition(marker)[2].strip()


def finetune(case, folder, *more, model=MODEL):
    return train(DATA, folder, *case["flags"].split(), "--finetune-from-model", model, *more)


@pytest.mark.parametrize("name", VARIANTS["activations"])
def test_activations(name, tmp_path):
    case, state = VARIANTS["activations"][name], torch.load(MODEL, weights_only=False)
    state["cfg"]["model"].activation_fn = name
    torch.save(state, model := tmp_path / "model.pt")
    found = finetune(case, tmp_path, "--disable-validation", "--no-save", model=model)
    assert_same_updates(found, case["updates"], **TOLERANCES)


@pytest.mark.parametrize("split", [[], SPLIT], ids=["unsplit", "split"])
@pytest.mark.parametrize("case", VARIANTS["adafactor"], ids=after("adafactor "))
def test_adafactor(case, split, tmp_path):
    found, expected = finetune(case, tmp_path, "--disable-validation", *split), case["updates"]
    if "--relative-step" in case["flags"]:  # fairseq logs --lr, which it then does not use.
        rates = [1e-6 * n if "--warmup-init" in case["flags"] else 1e-2 for n in range(2, 18)]
        expected = [row | {"lr_logged": rate} for row, rate in zip(expected, rates, strict=True)]
    assert_same_updates(found, expected, **TOLERANCES)


def test_adafactor_goes_on_exactly_and_on_another_split(tmp_path):
    case, quick = VARIANTS["adafactor"][1], "--disable-validation"
    finetune(case, tmp_path / "unbroken", quick)
    for folder, split in [("resumed", []), ("split", SPLIT)]:
        finetune(case, tmp_path / folder, quick, "--max-update", 7)
        found = finetune(case, tmp_path / folder, quick, *split)
        assert_same_updates(found, case["updates"], **TOLERANCES)
    resumed = tensors(tmp_path / "resumed")
    torch.testing.assert_close(resumed, tensors(tmp_path / "unbroken"), rtol=0, atol=0)
    assert resumed["exp_avg_sq_col/encoder.0.attention.qkv.weight"].shape == (3, 16)


@pytest.mark.parametrize(("first", "then"), [("adam", "adafactor"), ("adafactor", "adam")])
def test_another_optimiser_starts_afresh(first, then, tmp_path):
    """Both optimisers have state tensors named exp_avg and exp_avg_sq."""
    case = VARIANTS["adafactor"][1]
    for folder, saving in [("with", []), ("without", ["--no-save-optimizer-state"])]:
        run = [case, tmp_path / folder, "--disable-validation", "--optimizer"]
        finetune(*run, first, "--max-update", 3, *saving)
        finetune(*run, then, "--max-update", 6, "--no-save-optimizer-state=false")
    assert f"{first}, so {then} starts afresh" in (tmp_path / "with/train.log").read_text()
    found, expected = tensors(tmp_path / "with"), tensors(tmp_path / "without")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", VARIANTS["polynomials"], ids=lambda case: case["total_num_update"])
def test_polynomial_rates(case):
    config = OptimizationConfig(**{key: value for key, value in case.items() if key != "rates"})
    expected = [float(rate) for rate in case["rates"].split()]
    found = [learning_rate(config, done) for done in range(len(expected))]
    assert found == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("case", VARIANTS["plateaus"], ids=after("--lr-shrink 0.5"))
def test_plateaus(case, tmp_path):
    assert case["updates"][-1]["lr_logged"] < 3e-3
    assert_same_updates(finetune(case, tmp_path, "--no-save"), case["updates"], **TOLERANCES)


def test_stopping_changes_no_plateau(tmp_path):
    """A stop adds a validation, which must not count; the best score and the wait must last."""
    case = VARIANTS["plateaus"][0]
    for stop in (18, 21, 24, 33):
        finetune(case, tmp_path, "--max-update", stop)
    assert_same_updates(finetune(case, tmp_path), case["updates"], **TOLERANCES)


def test_resetting_the_schedule_forgets_its_plateaus(tmp_path):
    case = VARIANTS["plateaus"][1]
    lowered = finetune(case, tmp_path / "first", "--max-update", 25)[-1]["lr"]
    flags = [*case["flags"].split(), "--restore-file", tmp_path / "first", "--max-update", 26]
    *_, again = train(DATA, tmp_path / "again", *flags, "--reset-lr-scheduler")
    assert (lowered, again["lr"]) == (1.5e-3, 3e-3)


@pytest.mark.parametrize("case", VARIANTS["ngrams"], ids=after("--max-len-b 24"))
def test_no_repeated_ngrams(case):
    def translate(*more):
        flags = [*case["flags"].split(), "--remove-bpe", "--input", FIXTURES / "test.de", *more]
        return in_process("translate", DATA, "--path", MODEL, *flags).stdout.splitlines()

    assert translate() == case["hypotheses"] != translate("--no-repeat-ngram-size", 0)
