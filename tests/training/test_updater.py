"""Clipping, accumulation, loss scaling and skipped updates, as the command line runs them."""

import math

import pytest
import torch

from pipetrain.runtime.worker import Worker
from tests.toy import history, tensors

FOUR_STAGES = ["--pipeline-balance", "1,2,2,1", "--pipeline-devices", "0,1,2,3"]
PLAIN = ["--dropout", 0, "--adam-eps", 1e-4, "--disable-validation"]


def column(folder, key):
    return [row[key] for row in history(folder, "train_inner")]


def spoil_gradients(monkeypatch, lane, when):
    """Makes one lane's gradient infinite in the calls, counted from 1, that `when` picks."""
    sum_gradients, calls = Worker.sum_gradients, []

    def spoiled(worker):
        sum_gradients(worker)
        if worker.lane.index == lane:
            calls.append(1)
            if when(len(calls)):
                worker.weights.flat_gradient[0] = math.inf

    monkeypatch.setattr(Worker, "sum_gradients", spoiled)


def test_clipping_over_four_stages_is_that_of_one(train, tmp_path):
    flags = [*PLAIN, "--clip-norm", 0.1, "--adam-betas", "0,0.9", "--max-update", 3]
    train(*flags, name="unsplit")
    train(*flags, *FOUR_STAGES, "--pipeline-chunks", 4)
    state = tensors(tmp_path / "run")
    torch.testing.assert_close(state, tensors(tmp_path / "unsplit"))
    # With a first beta of 0, the first moment is the gradient that Adam saw.
    clipped = torch.cat([t.flatten() for key, t in state.items() if key.startswith("exp_avg/")])
    assert clipped.norm() == pytest.approx(0.1, rel=1e-4)
    assert min(column(tmp_path / "run", "gnorm")) > 0.2


def test_update_frequency_may_change_by_epoch_and_loses_no_sentence(train, tmp_path):
    train(*PLAIN, "--update-freq", "2,4", "--max-epoch", 2)
    assert column(tmp_path / "run", "bsz") == [16, 16, 16, 16, 8, 32, 32, 8]


def test_an_infinite_gradient_in_one_stage_is_skipped_by_all(train, tmp_path, monkeypatch):
    train(*FOUR_STAGES, "--max-update", 1, "--lr", 0, name="untouched")
    spoil_gradients(monkeypatch, lane=1, when=lambda call: call == 1)
    log = train(*FOUR_STAGES, "--max-update", 1, "--lr", 0, "--adam-betas", "0.5,0.5")
    assert "update 1 is not finite; skipped" in log
    # One step from zero moments leaves m = g / 2 and v = g * g / 2, in every stage.
    state = tensors(tmp_path / "run")
    for name in (key.removeprefix("model/") for key in state if key.startswith("model/")):
        assert state[f"model/{name}"].equal(tensors(tmp_path / "untouched")[f"model/{name}"])
        torch.testing.assert_close(state[f"exp_avg_sq/{name}"], 2 * state[f"exp_avg/{name}"] ** 2)


@pytest.mark.parametrize("flags", [[], ["--fp16", "--min-loss-scale", 1]])
def test_lasting_divergence_stops_with_advice(flags, train, tmp_path, monkeypatch):
    train(*FOUR_STAGES, "--max-epoch", 1)
    best = tensors(tmp_path / "run", "checkpoint_best")
    spoil_gradients(monkeypatch, lane=1, when=lambda call: True)
    log = train(*FOUR_STAGES, *flags, "--max-epoch", 3, status=1)
    assert "diverged" in log and "lower --lr" in log and "Traceback" not in log
    for name in ("checkpoint_best", "checkpoint_last"):
        torch.testing.assert_close(tensors(tmp_path / "run", name), best, rtol=0, atol=0)


def test_the_loss_scale_falls_on_overflow_and_grows_again(train, tmp_path):
    flags = [*PLAIN, "--max-update", 6, "--fp16", "--fp16-scale-window", 2]
    assert "float16 overflow" in train(*flags, "--fp16-init-scale", 2**16, name="high")
    assert column(tmp_path / "high", "loss_scale")[0] < 2**16

    train(*flags, "--fp16-init-scale", 4)
    train(*PLAIN, "--max-update", 6, name="full")
    assert column(tmp_path / "run", "loss_scale") == [4, 8, 8, 16, 16, 32]
    norms = column(tmp_path / "full", "gnorm")
    assert column(tmp_path / "run", "gnorm") == pytest.approx(norms, rel=0.03)
