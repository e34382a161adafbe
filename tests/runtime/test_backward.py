"""Frozen weights cost nothing, and weights' gradients may wait for a pass of their own."""

import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.layers.linear import Linear
from pipetrain.models.transformer import TransformerFamily
from pipetrain.runtime.context import Backward, Context
from tests.oracle import Oracle
from tests.tiny import (
    SMOOTHING,
    VOCABULARY,
    as_batch,
    assert_matches_oracle,
    freezing,
    gradients_of,
    job_of,
    make_job,
    model_config,
    modules_of,
    random_pairs,
    random_split,
    state_of,
)

CONFIG = model_config()
STACK = TransformerFamily(CONFIG, VOCABULARY).stack("encoder")
PAIRS = random_pairs(np.random.default_rng(0), 9)


@pytest.mark.parametrize(("weight", "inputs"), [(True, True), (True, False), (False, True)])
def test_a_product_is_taken_only_for_a_gradient_that_is_wanted(weight, inputs):
    layer, leaf = Linear(STACK, 4, {"out": 3}), torch.ones(5, 4, requires_grad=inputs)
    layer.weight.requires_grad_(weight)
    x = leaf.clone()
    output, held = layer(Context(), x), weakref.ref(x.untyped_storage())
    del x
    assert (held() is not None) == weight
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        output.backward(torch.ones_like(output))
    assert counter.get_total_flops() == 2 * 5 * 4 * 3 * (weight + inputs)
    assert (layer.weight.grad is not None, leaf.grad is not None) == (weight, inputs)


IN_PLACE = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}


@pytest.mark.parametrize("seed", range(10))
def test_with_any_blocks_frozen_the_rest_get_the_unsplit_gradients(seed):
    rng, make_blocks = np.random.default_rng(seed), make_job(CONFIG).make_blocks
    frozen = {block.name for block in make_blocks() if rng.random() < 0.6}
    job = job_of(partial(freezing, make_blocks, frozen), *random_split(rng, 8))
    with closing(StreamsEngine(replace(job, recompute=["never", "always"][seed % 2]))) as engine:
        oracle = Oracle(CONFIG, state_of(engine))
        oracle.loss(*PAIRS, SMOOTHING)
        engine.accumulate([as_batch(PAIRS, 3)])
        gradients = {name: gradient.double() for name, gradient in gradients_of(engine).items()}
        with_state = {
            key.partition("/")[2] for key in state_of(engine) if key.startswith("exp_avg/")
        }
    trained = {n: g for n, g in oracle.gradients().items() if not n.startswith(tuple(frozen))}
    torch.testing.assert_close(gradients, trained, rtol=1e-4, atol=1e-4)
    assert with_state == trained.keys()


def test_a_frozen_prefix_of_stages_keeps_no_graph_and_gets_no_gradient():
    frozen = {"source_embedding", "encoder.0", "encoder.1", "encoder_norm"}
    job = job_of(partial(freezing, make_job(CONFIG).make_blocks, frozen), [2, 2, 4], [0, 1, 2])
    with closing(StreamsEngine(job)) as engine:
        seen = []
        for name in ("encoder.0", "encoder.1", "decoder.0"):
            modules_of(engine)[name].register_forward_hook(
                lambda _, args, output: seen.append((args[-1].requires_grad, output.requires_grad))
            )
        engine.accumulate([as_batch(PAIRS, 1)])
    assert seen == [(False, False), (False, False), (False, True)]


def test_a_deferred_product_waits_until_it_is_run():
    layer, backward = Linear(STACK, 4, {"out": 3}), Backward(deferred=[])
    layer(Context(backward=backward), torch.ones(5, 4)).sum().backward()
    assert layer.weight.grad is None
    backward.run_deferred()
    assert layer.weight.grad.equal(torch.full((3, 4), 5.0)) and layer.bias.grad.tolist() == [5] * 3


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_zero_bubble_takes_the_weights_gradients_in_passes_of_their_own(recompute):
    options = {"schedule": "zero_bubble", "recompute": recompute, "traced_updates": 9}
    job = make_job(CONFIG, [2, 3, 3], [0, 1, 0], **options)
    with closing(StreamsEngine(job)) as engine:
        assert_matches_oracle(engine, CONFIG, [PAIRS], chunks=3)
        lanes = engine.accumulate([as_batch(PAIRS, 3)]).lanes
    assert [sum(span.what == "weights" for span in lane.spans) for lane in lanes] == [6, 3]
