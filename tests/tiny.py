"""A tiny transformer, random batches for it, and the check of an engine against the oracle."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.inference.beam import BeamSearch
from pipetrain.models.pairs import Pairs, even_slices
from pipetrain.models.transformer import TransformerFamily
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.operators import table
from pipetrain.optimizers.adam import Adam
from pipetrain.planning.placement import parse_place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.decoding import DecodeRequest
from pipetrain.runtime.job import Chunk, Job
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import GenerationConfig, ModelConfig
from tests.oracle import EOS, Oracle

VOCAB = 40
VOCABULARY = dictionary_vocabulary(VOCAB, VOCAB)
SMOOTHING = 0.1


@dataclass(frozen=True)
class WatchedAdam(Adam):
    """With one more slot, in which any backend's engine shows its latest gradients."""

    def state_shapes(self, weight, role):
        return super().state_shapes(weight, role) | {"gradient": tuple(weight.shape)}

    def step(self, weights, slots, step):
        for weight, own in zip(weights, slots, strict=True):
            own["gradient"].copy_(weight.grad)
        super().step(weights, slots, step)


OPTIMIZER = WatchedAdam((0.9, 0.98), eps=1e-4, weight_decay=0.01)


def use_references(monkeypatch):
    """Do in this process what PIPETRAIN_KERNELS=0 does."""
    for operator in table.FAST_FORMS:
        monkeypatch.setattr(operator, "forms", ())


def without_kernels(monkeypatch):
    """Leave the operators the forms that a GPU has."""
    monkeypatch.setattr(table, "KERNEL_DTYPES", set())


def model_config(layers=2, **changes):
    sizes = {"layers": layers, "embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2}
    both = {
        f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()
    }
    return ModelConfig(**{**both, "dropout": 0.0, **changes})


def make_job(config, balance=None, devices=(0,), **options):
    make_blocks = partial(
        TransformerFamily(config, VOCABULARY).blocks, SmoothedCrossEntropy(SMOOTHING)
    )
    return job_of(make_blocks, balance, devices, **{"thread_safe": True, **options})


def job_of(make_blocks, balance=None, devices=(0,), optimizer=OPTIMIZER, **options):
    """A number in `devices` is a CPU lane."""
    places = [parse_place(f"cpu:{d}" if isinstance(d, int) else d) for d in devices]
    blocks = make_blocks()
    return Job(
        make_blocks, make_plan(blocks, balance or [len(blocks)], places), optimizer, **options
    )


def freezing(make_blocks, names):
    def frozen(block):
        return block.build().requires_grad_(False)

    return [
        block._replace(module=partial(frozen, block), frozen=True) if block.name in names else block
        for block in make_blocks()
    ]


def sentences(rng, lengths):
    return [np.append(rng.integers(4, VOCAB, length - 1), EOS) for length in lengths]


def random_pairs(rng, count, longest=9):
    return tuple(sentences(rng, rng.integers(1, longest + 1, count)) for _ in range(2))


def as_batch(pairs, chunks, seed=0, start=EOS):
    sources, targets = pairs
    runs = even_slices(sources, targets, chunks)
    return [Chunk(Pairs(sources[r], targets[r], start), seed + i) for i, r in enumerate(runs)]


def step(number=1, lr=0.01, divisor=1.0):
    return OptimizerStep(number, lr, divisor)


def whole(source):
    return {key: source.read(key) for key in source.specs}


def state_of(engine):
    """In every process of a team."""
    return engine.read_state(whole)


def load(engine, state):
    engine.load(TensorSource.of(state))


def modules_of(engine):
    """The live ones of a streams engine."""
    return {name: m for worker in engine.workers for name, m in worker.weights.modules.items()}


def gradients_of(engine):
    engine.step(step(lr=0.0))
    found = engine.read_state(lambda state: whole(state.with_prefix("gradient/")))
    return {key.removeprefix("gradient/"): tensor for key, tensor in found.items()}


Best = namedtuple("Best", "tokens score")


def search(
    engine, sources, limits, config=None, batch=99, room=np.inf, vocabulary=VOCABULARY, prompts=None
):
    """Return each sentence's best hypothesis."""
    start = partial(BeamSearch, config or GenerationConfig(), vocabulary)
    prompts = prompts or [[vocabulary.start]] * len(sources)
    batches = [slice(first, first + batch) for first in range(0, len(sources), batch)]
    requests = [
        DecodeRequest(
            Pairs.from_prompts(sources[rows], prompts[rows]),
            partial(start, limits[rows], room, prompts=prompts[rows]),
        )
        for rows in batches
    ]
    results = engine.decode(requests, engine.decoding_capacity().in_flight)
    return [ranked and Best(*ranked[0][:2]) for result in results for ranked in result]


def assert_matches_oracle(engine, config, batches, chunks):
    """`batches` holds (sources, targets) for each batch of one update."""
    oracle = Oracle(config, state_of(engine))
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
        engine.step(step(number))
    return losses


def random_split(rng, blocks, fewest=1, most=6):
    stages = int(rng.integers(fewest, most + 1))
    cuts = np.sort(rng.choice(np.arange(1, blocks), stages - 1, replace=False))
    return np.diff([0, *cuts, blocks]).tolist(), rng.integers(0, 4, stages).tolist()
