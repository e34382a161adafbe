"""No memory grows as the square of a sentence's length, or of the beam."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.layers.transformer_layer import DecoderLayer
from pipetrain.models.pairs import Pairs
from pipetrain.models.transformer import TransformerFamily
from pipetrain.operators import attentions
from pipetrain.runtime.context import Context
from pipetrain.runtime.memory import TensorMemory
from pipetrain.runtime.worker import Worker
from pipetrain.schema import GenerationConfig
from tests.tiny import (
    VOCABULARY,
    as_batch,
    make_job,
    model_config,
    search,
    sentences,
    use_references,
    without_kernels,
)


class Largest(TorchDispatchMode):
    """Notes the most elements that any operator has returned."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if hasattr(leaf, "numel")]
        self.elements = max([self.elements, *sizes])
        return result


def largest_in(method, work, monkeypatch):
    """While `work(engine)` runs, within that method of the lane's worker."""
    largest, original = Largest(), getattr(Worker, method)

    def watched(*args):
        with largest:
            return original(*args)

    job = make_job(model_config(layers=1, max_target_positions=2048))
    with monkeypatch.context() as patch, closing(StreamsEngine(job)) as engine:
        patch.setattr(Worker, method, watched)
        patch.setattr(Worker, "_decoders", 1)  # Other threads would not be watched.
        work(engine)
    assert largest.elements
    return largest.elements


def test_a_target_twice_as_long_takes_twice_the_memory(monkeypatch):
    def largest(length):
        rng = np.random.default_rng(0)
        batch = as_batch((sentences(rng, [3, 4]), sentences(rng, [length, 5])), 1)
        return largest_in("accumulate", lambda engine: engine.accumulate([batch]), monkeypatch)

    assert largest(2000) <= 2.1 * largest(1000)


@pytest.mark.parametrize("with_kernels", [True, False])
def test_a_beam_twice_as_wide_takes_twice_the_memory(with_kernels, monkeypatch):
    if not with_kernels:
        without_kernels(monkeypatch)

    def largest(beam):
        sources, config = sentences(np.random.default_rng(0), [4]), GenerationConfig(beam=beam)
        config.min_len = 12
        return largest_in("decode", lambda on: search(on, sources, [12], config), monkeypatch)

    assert largest(800) <= 2.2 * largest(400)


@pytest.mark.parametrize("forms", [None, without_kernels, use_references])
@pytest.mark.parametrize(
    ("rate", "positions"), [(0.1, "learned"), (0, "relative"), (0.1, "relative")]
)
def test_attention_takes_linear_memory_with_dropout_and_a_bias(rate, positions, forms, monkeypatch):
    monkeypatch.setattr(attentions, "_SCORES_AT_ONCE", {"cpu": 1 << 16})
    if forms:
        forms(monkeypatch)
    stack = TransformerFamily(model_config(attention_dropout=rate), VOCABULARY).stack("decoder")
    stack = replace(stack, positions=positions, relative_buckets=8, relative_max_distance=9)

    def peak(length):
        layer, sentence = DecoderLayer(stack), [np.arange(length)]
        context, x = Context(Pairs(sentence, sentence, 0).to("cpu")), torch.randn(length, 16)
        with TensorMemory() as memory:
            layer(context, x, x).sum().backward()
        return memory.peak

    assert peak(600) <= 2.1 * peak(300)
