"""The U-Net example against its unsplit model."""

import copy
import re

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from pipetrain import Pipeline
from recipes.examples import unet
from tests.api.models import EXACT, gradients, lanes


@pytest.mark.parametrize(
    ("balance", "devices", "recompute"),
    [([1, 3, 2], lanes(0, 1, 0), "never"), ([1] * 6, lanes(0, 1, 2, 3, 1, 2), "always")],
)
@pytest.mark.parametrize("chunks", [1, 3])
def test_it_matches_the_unsplit_model(balance, devices, recompute, chunks):
    torch.manual_seed(0)
    unsplit, loss = unet.UNet(width=2).double(), F.binary_cross_entropy_with_logits
    whole, blocks = copy.deepcopy(unsplit), unet.blocks(copy.deepcopy(unsplit))
    pipeline = Pipeline(blocks, balance, devices=devices, chunks=chunks, recompute=recompute)
    pictures, masks = (tensor.double() for tensor in unet.discs(7, size=8))

    # In training, batch norm normalises each chunk by itself.
    expected = loss(torch.cat([unsplit(part) for part in pictures.tensor_split(chunks)]), masks)
    expected.backward()
    assert_close(pipeline.train_step(pictures, masks, loss), expected.detach(), **EXACT)
    assert_close(gradients(pipeline), gradients(unsplit), **EXACT)

    # Only the first norm's input does not depend on the chunks.
    whole(pictures)
    same = {k: t for k, t in whole.state_dict().items() if chunks == 1 or k.startswith("down1")}
    assert_close({key: pipeline.state_dict()[key] for key in same}, same, **EXACT)

    whole.load_state_dict(pipeline.state_dict())
    assert_close(pipeline.eval()(pictures), whole.eval()(pictures), **EXACT)


def test_it_learns(capsys):
    unet.main()
    pipelined, unsplit = map(float, re.findall(r"([\d.]+)% of pixels", capsys.readouterr().out))
    assert pipelined == unsplit > 90
