"""How sentences are shared out among the batches that are decoded at the same time."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.inference.batches import BatchLimits
from pipetrain.planning.placement import Place
from pipetrain.runtime.decoding import Capacity
from pipetrain.schema import Config


@given(st.integers(0, 99), st.sampled_from([90, 700.5, math.inf]), st.integers(0, 3))
def test_even_batches_keep_every_limit_and_every_sentence(seed, tokens, spare):
    rng = np.random.default_rng(seed)
    sizes, keep = rng.integers(1, 30, 60), rng.random(60) < 0.8
    costs, limits = 3 * sizes, BatchLimits(20, 5, tokens, source_tokens=200)
    count = len(limits.split(costs, sizes, keep)) + spare
    batches = limits.split_evenly(costs, sizes, keep, count)
    assert len(batches) <= count and sorted(np.concatenate(batches)) == list(np.flatnonzero(keep))
    for batch in batches:
        assert len(batch) <= 20 and len(batch) * costs[batch].max() <= tokens
        assert len(batch) * sizes[batch].max() <= 200


def test_a_small_last_batch_is_evened_out():
    sizes, limits = np.full(42, 7), BatchLimits(20, 5, math.inf, math.inf)
    assert list(map(len, limits.split_evenly(sizes, sizes, sizes > 0, 4))) == [11, 11, 11, 9]


@pytest.mark.parametrize(("width", "sentences"), [(64, 256), (256, 204), (512, 102), (4096, 102)])
def test_only_a_narrow_model_gets_larger_batches_on_a_cpu(width, sentences):
    config = Config()
    config.model.decoder_embed_dim = width
    places, capacity = [Place("cpu", 0)], Capacity(2, math.inf)
    assert (
        BatchLimits.of(SimpleNamespace(config=config), places, capacity, 5).sentences == sentences
    )
