"""Weights that an optimiser steps together end as if each had been stepped alone."""

import pytest
import torch

from pipetrain.optimizers import Adafactor, Adam, Muon, batches
from pipetrain.runtime.optimizer import OptimizerStep, WeightRole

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


def train(optimizer, together=True, device="cpu"):
    """Return the weights and their states after three steps on gradients of unlike sizes."""
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(device) for shape, _ in WEIGHTS]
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
def test_no_bit_of_adafactors_step_depends_on_the_lanes_other_weights(optimizer, any_batch_size):
    """Copies of a tied weight would otherwise drift apart."""
    torch.testing.assert_close(train(optimizer), train(optimizer, together=False), rtol=0, atol=0)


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
