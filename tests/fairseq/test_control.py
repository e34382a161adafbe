"""Speeds, resets, and when a run validates, saves and stops, against what fairseq did."""

import json

import pytest

from pipetrain.schema import OptimizationConfig
from pipetrain.training.learning_rates import learning_rate
from tests.command import metrics
from tests.fairseq.parity import FIXTURES, assert_same_updates, train

CONTROL = json.loads((FIXTURES / "control.json").read_text())
SCHEDULES = json.loads((FIXTURES / "schedules.json").read_text())
DATA, MODEL = FIXTURES / "joined", FIXTURES / "pre_norm_joined.pt"


def after(marker):
    return lambda case: case["flags"].rpartition(marker)[2].strip()


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case["lr_scheduler"])
def test_rates(case):
    config = OptimizationConfig(**{key: value for key, value in case.items() if key != "rates"})
    expected = [float(rate) for rate in case["rates"].split()]
    found = [learning_rate(config, done) for done in range(len(expected))]
    assert found == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("case", CONTROL["resets"], ids=after("--weight-decay 0.01"))
def test_resets(case, tmp_path):
    flags = [*case["flags"].split(), "--restore-file", MODEL, "--disable-validation", "--no-save"]
    assert_same_updates(train(DATA, tmp_path, *flags), case["updates"], loss=1e-5, gnorm=1e-4)


@pytest.mark.parametrize("case", CONTROL["intervals"], ids=after("--adam-eps 1e-6"))
def test_validating_saving_and_stopping(case, tmp_path):
    updates = train(DATA, tmp_path, *case["flags"].split(), "--finetune-from-model", MODEL)
    assert len(updates) == case["updates"]
    validated = [str(row["num_updates"]) for row in metrics(tmp_path, "valid")]
    # fairseq leaves the end of --max-epoch unvalidated if no interval falls on it.
    assert validated == list(dict.fromkeys([*case["validated"].split(), str(len(updates))]))

    expected = set(case["saved"].split())
    if "--save-interval-updates 2" in case["flags"]:
        # fairseq skips these: before --validate-after-updates, and at an epoch's end.
        expected |= {"checkpoint_1_2", "checkpoint_1_4", "checkpoint_1_6", "checkpoint_2_12"}
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == expected
