"""Losses of the user's own that leave labels out, against the unsplit model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipetrain import Pipeline
from tests.api.models import WIDTH, assert_same_step, lanes, linear

# The second of three chunks has no label that counts.
LABELS = torch.tensor([[1, 0], [2, 3], [5, 0], [0, 0], [0, 0], [4, 4], [3, 0]])
WEIGHT = torch.arange(1.0, WIDTH + 1).double()


class Flat(nn.CrossEntropyLoss):
    def forward(self, output, y):
        return super().forward(output.flatten(0, 1), y.flatten())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.NLLLoss(WEIGHT, ignore_index=0)

    def forward(self, output, y):
        return 2 * self.inner(output.log_softmax(2).permute(1, 2, 0), y.T) + output.square().mean()


class ByHand(nn.CrossEntropyLoss):
    def forward(self, output, y):
        return -output.log_softmax(2).gather(2, y[:, :, None])[y != self.ignore_index].mean()


def shifted(output, y, **options):
    return F.cross_entropy(output[:, 0], y[:, 1], **options)


def step(loss, chunks=3, **options):
    torch.manual_seed(0)
    model, x = nn.Sequential(linear(), linear()), torch.randn(7, 2, WIDTH).double()
    unsplit = copy.deepcopy(model)
    pipeline = Pipeline(model, [1, 1], devices=lanes(0, 1), chunks=chunks, **options)
    assert_same_step(pipeline, unsplit, x, LABELS, loss)


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize(
    "loss",
    [
        Flat(ignore_index=0),
        Flat(WEIGHT, ignore_index=0, label_smoothing=0.1),
        Flat(ignore_index=0, reduction="sum"),
        Mixed(),
        lambda output, y: F.cross_entropy(output.mT, y, ignore_index=0),
        ByHand(),
        shifted,
    ],
)
def test_a_mean_over_labels_is_the_whole_batchs(loss, recompute):
    step(loss, recompute=recompute)


@pytest.mark.parametrize(
    ("loss", "named"),
    [
        (ByHand(ignore_index=0), "ByHand has ignore_index=0"),
        (lambda output, y: shifted(output, y, ignore_index=0), "not the target's own"),
    ],
)
def test_a_mean_whose_count_is_not_known_is_refused(loss, named):
    step(loss, chunks=1)
    with pytest.raises(ValueError, match=f"{named}.*reduction='sum'"):
        step(loss)
