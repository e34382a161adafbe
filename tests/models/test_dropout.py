"""Dropout keeps what its rate says, and scales it so that the mean stays."""

import pytest
import torch

from pipetrain.models.layers.dropout import Dropout
from pipetrain.runtime.context import Context

COUNT = 400_001  # Not a multiple of a vector.


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3, 0.9])
@pytest.mark.parametrize("residual", [None, 3.0])
def test_keep_rate_and_scale(rate, residual):
    x = torch.ones(COUNT, requires_grad=True)
    added = residual and torch.full((COUNT,), residual)
    output = Dropout(rate)(Context(seed=1), x, added) - (residual or 0)
    kept = output != 0
    deviation = (rate * (1 - rate) / COUNT) ** 0.5
    assert kept.double().mean() == pytest.approx(1 - rate, abs=4 * deviation)
    assert output[kept].unique().tolist() == pytest.approx([1 / (1 - rate)], rel=1e-4)
    output.sum().backward()
    torch.testing.assert_close(x.grad, output.detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_precision_drops_the_same_and_adds_the_exact_scale(dtype):
    residual = torch.zeros(999, dtype=torch.promote_types(dtype, torch.float32))
    found = Dropout(0.1)(Context(seed=1), torch.ones(999, dtype=dtype), residual)
    expected = Dropout(0.1)(Context(seed=1), torch.ones(999))
    torch.testing.assert_close(found.float(), expected)


def test_masks_repeat_with_the_seed_and_are_otherwise_independent():
    def two_masks(seed):
        context = Context(seed=seed)
        return [Dropout(0.5)(context, torch.ones(COUNT)) for _ in range(2)]

    (first, second), (again, _), (other, _) = two_masks(1), two_masks(1), two_masks(2)
    assert first.equal(again)
    correlations = torch.stack([first, second, other, first.roll(1)]).corrcoef()
    assert (correlations - torch.eye(4)).abs().max() < 4 / COUNT**0.5
