"""A user's own random layers, while lanes draw at the same time."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from pipetrain import Pipeline
from tests.api.models import EXACT, WIDTH, Apply, gradients, lanes


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, x: F.dropout(x))
    return layer


LAYERS = {
    "dropout": nn.Dropout,
    "in place": lambda: nn.Dropout(inplace=True),
    "rrelu": nn.RReLU,
    "noise": lambda: Apply(lambda x: x * torch.randn_like(x) + torch.rand(x.shape)),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.3, batch_first=True),
    "lstm": lambda: nn.Sequential(nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5), Apply(lambda r: r[0])),
    "hook": hooked,
}


def step(layer, balance, devices, seed=1, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), layer()) for _ in range(3)))
    x, y = torch.randn(2, 12, 3, WIDTH).double()
    pipeline = Pipeline(model.double(), balance, devices=devices, chunks=6, **options)
    torch.manual_seed(seed)
    return pipeline.train_step(x, y, F.mse_loss), gradients(pipeline), torch.get_rng_state()


@pytest.mark.parametrize("name", LAYERS)
def test_neither_the_split_nor_recomputation_changes_what_is_drawn(name):
    """One lane that keeps its activations is plain autograd, so its gradients are right."""
    expected = step(LAYERS[name], [3], lanes(0))
    for schedule in ("1f1b", "gpipe"):
        actual = step(
            LAYERS[name], [1, 1, 1], lanes(0, 1, 2), recompute="always", schedule=schedule
        )
        assert_close(actual, expected, **EXACT)
    assert step(LAYERS[name], [3], lanes(0), seed=2)[0] != expected[0]
    assert not is_in_torch_dispatch_mode()


def test_masks_differ_between_chunks_blocks_sites_and_steps():
    torch.manual_seed(0)
    twice = nn.Sequential(nn.Dropout(), nn.Dropout())
    pipeline, x = Pipeline([twice, twice], [1, 1], devices=lanes(0, 1)), torch.ones(4, 4000)
    rows = torch.cat([pipeline(x), pipeline(x)])
    assert len(rows.unique(dim=0)) == 8
    assert (rows > 0).float().mean() == pytest.approx(1 / 16, abs=0.01)
    assert torch.equal(pipeline.eval()(x), x)


def test_a_layers_own_generator_is_left_alone():
    def noise(x):
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(3))

    assert torch.equal(Pipeline([Apply(noise)])(torch.ones(2, 5)), noise(torch.ones(2, 5)))
