"""No tensor grows as the square of a target's length, or of the beam."""

from contextlib import closing

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipetrain import kernels
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.runtime.worker import Worker
from pipetrain.schema import GenerationConfig
from tests.tiny import as_batch, make_job, model_config, search, sentences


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
        monkeypatch.setattr(kernels, "PRECISIONS", set())

    def largest(beam):
        sources, config = sentences(np.random.default_rng(0), [4]), GenerationConfig(beam=beam)
        config.min_len = 12
        return largest_in("decode", lambda on: search(on, sources, [12], config), monkeypatch)

    assert largest(800) <= 2.2 * largest(400)
