"""A tiny transformer, random batches for it, and the check of an engine against the oracle."""

from functools import partial

import numpy as np
import pytest
import torch

from pipetrain.model.pairs import split_pairs
from pipetrain.model.transformer import transformer_blocks
from pipetrain.planning.placement import parse_place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.engine import AdamStep, Chunk, Job
from pipetrain.schema import ModelConfig
from tests.oracle import EOS, Oracle

VOCAB = 40
SMOOTHING = 0.1


def model_config(layers=2, **changes):
    sizes = {"layers": layers, "embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2}
    both = {
        f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()
    }
    return ModelConfig(**{**both, "dropout": 0.0, **changes})


def make_job(config, balance=None, devices=(0,), **options):
    """A number in `devices` is a CPU lane."""
    make_blocks = partial(transformer_blocks, config, VOCAB, VOCAB, SMOOTHING)
    places = [parse_place(f"cpu:{d}" if isinstance(d, int) else d) for d in devices]
    blocks = make_blocks()
    return Job(make_blocks, make_plan(blocks, balance or [len(blocks)], places), **options)


def sentences(rng, lengths):
    return [np.append(rng.integers(4, VOCAB, length - 1), EOS) for length in lengths]


def random_pairs(rng, count, longest=9):
    return tuple(sentences(rng, rng.integers(1, longest + 1, count)) for _ in range(2))


def as_batch(pairs, chunks, seed=0):
    return [Chunk(data, seed + i) for i, data in enumerate(split_pairs(*pairs, chunks))]


def adam(number=1, **changes):
    settings = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-4, "weight_decay": 0.01, "divisor": 1.0}
    return AdamStep(number, **{**settings, **changes})


def gradients_of(engine):
    """Through the Engine protocol alone: with no decay, Adam's first moment is the gradient."""
    engine.step(adam(lr=0.0, betas=(0.0, 0.0)))
    state = engine.state()
    return {k.removeprefix("exp_avg/"): v.clone() for k, v in state.items() if "exp_avg/" in k}


def assert_matches_oracle(engine, config, batches, chunks):
    """`batches` holds (sources, targets) for each batch of one update."""
    oracle = Oracle(config, engine.state())
    sources, targets = ([s for batch in batches for s in batch[side]] for side in (0, 1))
    loss, nll = oracle.loss(sources, targets, SMOOTHING)
    totals = engine.accumulate([as_batch(batch, chunks) for batch in batches])
    assert totals.results == pytest.approx({"loss": loss, "nll_loss": nll}, rel=1e-5)
    expected = oracle.gradients()
    squared_norm = sum(gradient.square().sum().item() for gradient in expected.values())
    assert totals.squared_norm == pytest.approx(squared_norm, rel=1e-4)
    found = {name: gradient.double() for name, gradient in gradients_of(engine).items()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6 * squared_norm**0.5)


def curve(engine, updates=4, chunks=3, batches=1):
    """The loss of each of a few updates on fixed data."""
    rng = np.random.default_rng(0)
    losses = []
    for number in range(1, updates + 1):
        update = [
            as_batch(random_pairs(rng, 7), chunks, 100 * number + 10 * b) for b in range(batches)
        ]
        losses.append(engine.accumulate(update).results["loss"])
        engine.step(adam(number))
    return losses


def random_split(rng, blocks, fewest=1, most=6):
    stages = int(rng.integers(fewest, most + 1))
    cuts = np.sort(rng.choice(np.arange(1, blocks), stages - 1, replace=False))
    return np.diff([0, *cuts, blocks]).tolist(), rng.integers(0, 4, stages).tolist()
