"""Layers and comparisons for the tests of Pipeline. All is in float64, so bounds can be tight."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

WIDTH = 6
EXACT = {"rtol": 1e-10, "atol": 1e-12}


def lanes(*indices):
    return [f"cpu:{index}" for index in indices]


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


def batch(rows):
    return torch.randn(2, rows, WIDTH, dtype=torch.float64).unbind()


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *values):
        return self.function(*values)


def assert_same_step(pipeline, unsplit, x, y, loss=F.mse_loss, **options):
    expected = loss(unsplit(copy.deepcopy(x)), y)
    expected.backward()
    assert_close(pipeline.train_step(x, y, loss, **options), expected.detach(), **EXACT)
    assert_close(gradients(pipeline), gradients(unsplit), **EXACT)
