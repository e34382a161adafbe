"""Batch norm: each chunk is normalised alone, and the running statistics see the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipetrain import Block, Pipeline
from tests.api.models import EXACT, WIDTH, Apply, assert_same_step, batch, gradients, lanes, linear


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("recompute", ["never", "except_last", "always"])
def test_statistics_are_committed_once_for_the_whole_batch(recompute, momentum):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum)).double()
    whole, chunked = copy.deepcopy(model), copy.deepcopy(model)
    pipeline = Pipeline(model, [1, 1], devices=lanes(0, 1), chunks=3, recompute=recompute)
    for rows in (7, 2):
        x, y = 5 + torch.randn(rows, 2, 4, 4).double(), torch.randn(rows, 3, 4, 4).double()
        pipeline.train_step(x, y, F.mse_loss)
        whole(x)
        F.mse_loss(torch.cat([chunked(part) for part in x.tensor_split(3)[:rows]]), y).backward()
    assert_close(pipeline(x), torch.cat([chunked(part) for part in x.split(1)]), **EXACT)
    whole(x)
    assert_close(pipeline.state_dict(), whole.state_dict(), **EXACT)
    assert_close(gradients(pipeline), gradients(chunked), **EXACT)
    assert model[1].momentum == momentum


@pytest.mark.parametrize("affine", [True, False])
def test_a_norm_on_two_lanes_is_updated_once_for_each_use(affine):
    norm, (x, y) = nn.BatchNorm1d(WIDTH, affine=affine).double(), batch(11)
    unsplit = copy.deepcopy(norm)
    blocks = [
        Block(norm, writes="first"),
        Block(nn.Sequential(Apply(torch.exp), norm)),
        Block(Apply(torch.add), reads=("x", "first")),
    ]
    pipeline = Pipeline(blocks, [1, 2], devices=lanes(0, 1), chunks=4, recompute="always")
    pipeline.train_step(x, y, F.mse_loss)
    unsplit(x), unsplit(x.exp())
    assert_close(norm.state_dict(), unsplit.state_dict(), **EXACT)


def test_a_norm_that_the_user_froze_stays_frozen():
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).double().eval())
    unsplit, pipeline = copy.deepcopy(model), Pipeline(model, [1, 1], recompute="always")
    assert_same_step(pipeline, unsplit, *batch(9))
    assert_close(pipeline.state_dict(), unsplit.state_dict(), rtol=0, atol=0)


def test_recomputation_changes_no_other_buffer():
    model = nn.Sequential(nn.InstanceNorm1d(2, affine=True, track_running_stats=True))
    unsplit, x = copy.deepcopy(model), torch.randn(4, 2, 5)
    Pipeline(model, chunks=1, recompute="always").train_step(x, x, F.mse_loss)
    unsplit(x)
    assert_close(model.state_dict(), unsplit.state_dict())
