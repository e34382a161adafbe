"""Weights that an optimiser steps together end as if each had been stepped alone."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.optimizers import Adafactor, Adam, Averaging, Muon, adafactor, batches
from pipetrain.runtime.optimizer import OptimizerStep, WeightRole
from tests.tiny import as_batch, make_job, model_config, random_pairs

ADAFACTORS = {
    "adafactor": Adafactor(),
    "scaled": Adafactor(scale_parameter=True, weight_decay=0.1),
    "momentum": Adafactor(beta1=0.9, weight_decay=0.1),
}
MUON = Muon(Adam(weight_decay=0.1))
# Parts of one shape come in weights of several sizes, on both sides of what a CPU copies.
WEIGHTS = 2 * [
    *[((), ()), ((7,), ()), ((21,), (7, 7, 7)), ((20_001,), ())],
    *[((1, 9), ()), ((9, 1), ()), ((7, 5), ()), ((21, 5), (7, 7, 7)), ((35, 5), (21, 7, 7))],
    *[((101, 99), ()), ((202, 99), (101, 101)), ((303, 99), (101, 101, 101)), ((2, 3, 5, 4), ())],
]


def zero_state(optimizer, weight, part_sizes=()):
    shapes = optimizer.state_shapes(weight, WeightRole(part_sizes, is_matrix=weight.dim() == 2))
    return {name: weight.new_zeros(shape) for name, shape in shapes.items()}


def initial_weights():
    torch.manual_seed(0)
    return [torch.randn(shape) for shape, _ in WEIGHTS]


def train(optimizer, together=True, device="cpu"):
    """Return the weights and their states after three steps on gradients of unlike sizes."""
    weights = [weight.to(device) for weight in initial_weights()]
    states = [
        zero_state(optimizer, weight, part_sizes)
        for weight, (_, part_sizes) in zip(weights, WEIGHTS, strict=True)
    ]
    for number in range(1, 4):
        for weight in weights:
            weight.grad = (torch.randn(weight.shape) * 10 ** torch.randn(())).to(device)
        step = OptimizerStep(number, lr=0.05, divisor=3.0, update=number)
        if together:
            optimizer.step(weights, states, step)
        else:
            for weight, state in zip(weights, states, strict=True):
                optimizer.step([weight], [state], step)
    return weights, states


@pytest.fixture(params=[100, 50_000, 1 << 21])
def any_batch_size(request, monkeypatch):
    monkeypatch.setattr(batches, "_CPU_ELEMENTS", request.param)


@pytest.mark.parametrize("optimizer", ADAFACTORS.values(), ids=ADAFACTORS)
def test_adafactor_steps_a_batch_exactly_as_it_steps_each_weight(optimizer, any_batch_size):
    torch.testing.assert_close(train(optimizer), train(optimizer, together=False), rtol=0, atol=0)


def test_adafactor_steps_an_embedding_alike_beside_another_on_two_threads(request):
    """Copies of a tied one would otherwise drift apart."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    torch.manual_seed(0)
    optimizer, step = Adafactor(), OptimizerStep(1, lr=0.05, divisor=1.0)
    for gradient in torch.randn(8, 50_000, 4):
        weights = [torch.zeros(50_000, 4) for _ in range(3)]
        for weight in weights:
            weight.grad = gradient.clone()
        for lane in (weights[:1], weights[1:]):
            optimizer.step(lane, [zero_state(optimizer, weight) for weight in lane], step)
        assert weights[0].equal(weights[1])


def test_each_copy_of_a_tied_weight_is_stepped_alone(monkeypatch):
    calls = []
    monkeypatch.setattr(Adam, "step", lambda self, weights, *rest: calls.append(weights))
    job = make_job(model_config(share_all_embeddings=True), [4, 4], ["cpu:0", "cpu:1"])
    with closing(StreamsEngine(job)) as engine:
        engine.accumulate([as_batch(random_pairs(np.random.default_rng(0), 3), 1)])
        engine.step(OptimizerStep(1, lr=0.05, divisor=1.0))
    first, second = (weights[0] for weights in calls if len(weights) == 1)
    assert len(calls) == 4 and first.equal(second)


def test_muon_steps_a_batch_as_it_steps_each_matrix(any_batch_size):
    torch.testing.assert_close(train(MUON), train(MUON, together=False))


@pytest.mark.parametrize("optimizer", [*ADAFACTORS.values(), MUON], ids=[*ADAFACTORS, "muon"])
@pytest.mark.parametrize("shape", [(6, 4), (200, 100)])
def test_a_transposed_weight_steps_as_its_copy_and_an_empty_one_is_passed_over(optimizer, shape):
    torch.manual_seed(0)
    transposed, gradient = torch.randn(shape[::-1]).T, torch.randn(shape)
    start, copy, empty = transposed.clone(), transposed.contiguous(), torch.empty(4, 0)
    transposed.grad, copy.grad, empty.grad = gradient.clone(), gradient.clone(), empty.clone()
    halves = (shape[0] // 2,) * 2
    states = [zero_state(optimizer, weight, halves) for weight in (transposed, copy)]
    states.append(zero_state(optimizer, empty))
    optimizer.step([transposed, copy, empty], states, OptimizerStep(1, lr=0.05, divisor=1.0))
    assert not copy.equal(start)
    torch.testing.assert_close(transposed, copy)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ADAFACTORS.values(), ids=ADAFACTORS)
@pytest.mark.parametrize("small", [0, adafactor._SMALL_ON_GPU], ids=["in place", "stacked"])
def test_adafactor_on_a_gpu_steps_as_on_the_cpu(optimizer, small, monkeypatch):
    monkeypatch.setattr(adafactor, "_SMALL_ON_GPU", small)
    found, expected = train(optimizer, device="cuda"), train(optimizer)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.gpu
def test_adam_and_the_average_on_a_gpu_step_as_on_the_cpu():
    optimizer = Averaging(Adam(weight_decay=0.1), decay=0.9)
    found, expected = train(optimizer, device="cuda"), train(optimizer)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.gpu
def test_muon_on_a_gpu_steps_as_on_the_cpu_up_to_bfloat16():
    (weights, states), (cpu_weights, cpu_states) = train(MUON, device="cuda"), train(MUON)
    torch.testing.assert_close(states, cpu_states, check_device=False)
    for weight, expected, start in zip(weights, cpu_weights, initial_weights(), strict=True):
        assert (weight.cpu() - expected).norm() < 0.05 * (expected - start).norm()
