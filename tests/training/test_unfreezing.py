"""A weight that is unfrozen on resuming counts its steps from its own first."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.muon import Muon
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.runtime.tensors import TensorSource
from tests.tiny import as_batch, make_job, model_config, random_pairs, random_split, state_of
from tests.toy import tensors

RATE = 0.01
BIAS = "encoder.0.feed_forward.contract.bias"
OPTIMIZERS = {
    "adam": Adam(),
    "muon": Muon(Adam()),
    "adafactor": Adafactor(),
    "relative": Adafactor(relative_step=True, warmup_init=True),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_late_weights_step_as_in_a_new_run_across_saves_and_splits(optimizer, float64):
    rng, config = np.random.default_rng(0), model_config(share_all_embeddings=True)
    batches = [as_batch(random_pairs(rng, 5), 1) for _ in range(3)]

    def update(state, number, batch):
        job = replace(make_job(config, *random_split(rng, 8, fewest=2)), optimizer=optimizer)
        with closing(StreamsEngine(job)) as engine:
            if state:
                engine.load(TensorSource.of(state))
            engine.accumulate([batch])
            engine.step(OptimizerStep(number, RATE, divisor=4.0))
            return state_of(engine)

    def is_late(key):
        return "/encoder.0." in key or "embedding" in key

    start = update(None, 1, batches[0])
    resumed = {key: t for key, t in start.items() if key.startswith("model/") or not is_late(key)}
    new = {key: t for key, t in start.items() if key.startswith("model/")}
    for number, batch in enumerate(batches, 1):
        # With the same weights, both runs get the same gradients.
        new |= {key: t for key, t in resumed.items() if key.startswith("model/")}
        resumed, new = update(resumed, 50 + number, batch), update(new, number, batch)
        late = list(filter(is_late, new))
        torch.testing.assert_close({k: resumed[k] for k in late}, {k: new[k] for k in late})
    assert resumed[f"first_step/{BIAS}"] == 51
    assert all(is_late(key) for key in resumed if key.startswith("first_step/"))
    assert not any(key.startswith("first_step/") for key in new)


def test_the_first_step_is_the_rate_and_the_average_starts_from_the_weight(train, tmp_path):
    run, flags = tmp_path / "run", ["--disable-validation", "--store-ema", "--ema-decay", 0.9]
    flags += ["--optimizer", "adam", "--lr-scheduler", "fixed", "--lr", RATE, "--adam-eps", 1e-15]
    train(*flags, "--freeze", "encoder.0", "--max-update", 8)
    before = tensors(run)[f"model/{BIAS}"]
    train(*flags, "--freeze", "decoder.0", "--max-update", 9)
    after = tensors(run)
    step = after[f"model/{BIAS}"] - before
    torch.testing.assert_close(step.abs(), torch.full_like(step, RATE), rtol=1e-3, atol=0)
    torch.testing.assert_close(after[f"ema/{BIAS}"], before + 0.1 * step)
    assert after[f"first_step/{BIAS}"] == 9
