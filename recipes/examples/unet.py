"""Trains a U-Net with skip connections and batch norm to find discs in noise, in three stages.

python recipes/examples/unet.py [DEVICE DEVICE]
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

from pipetrain import Block, Pipeline


def convolutions(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.grow = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.mix = convolutions(2 * width, width)

    def forward(self, x, skip):
        return self.mix(torch.cat([self.grow(x), skip], dim=1))


class UNet(nn.Module):
    """An ordinary model, which knows nothing of pipelines."""

    def __init__(self, width=8):
        super().__init__()
        self.down1 = convolutions(1, width)
        self.down2 = nn.Sequential(nn.MaxPool2d(2), convolutions(width, 2 * width))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), convolutions(2 * width, 4 * width))
        self.up2, self.up1 = Up(2 * width), Up(width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        fine = self.down1(x)
        coarse = self.down2(fine)
        x = self.bottom(coarse)
        x = self.up2(x, coarse)
        x = self.up1(x, fine)
        return self.head(x)


def blocks(unet):
    """`UNet.forward`, line by line. With these names, both have the same state dict."""
    return [
        Block(unet.down1, name="down1", writes="fine"),
        Block(unet.down2, name="down2", reads="fine", writes="coarse"),
        Block(unet.bottom, name="bottom", reads="coarse"),
        Block(unet.up2, name="up2", reads=("x", "coarse")),
        Block(unet.up1, name="up1", reads=("x", "fine")),
        Block(unet.head, name="head"),
    ]


def discs(count, size=16):
    """Noisy pictures, and the masks of their discs."""
    axis = torch.linspace(0, 1, size)
    x, y = torch.rand(2, count, 1, 1, 1)
    masks = (torch.hypot(axis - x, axis[:, None] - y) < 0.3).float()
    return masks + torch.randn_like(masks), masks


def main(first="cpu:0", second="cpu:1"):
    torch.manual_seed(0)
    # Both ends of the U are on one device, so the largest skip never leaves it.
    model = Pipeline(blocks(UNet()), [1, 3, 2], devices=[first, second, first], chunks=4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, 61):
        pictures, masks = discs(16)
        optimizer.zero_grad()
        loss = model.train_step(pictures, masks, F.binary_cross_entropy_with_logits)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")

    unsplit = UNet().eval()
    unsplit.load_state_dict(model.state_dict())
    pictures, masks = discs(64)
    for name, trained in [("pipeline", model.eval()), ("unsplit", unsplit)]:
        right = (trained(pictures).cpu() > 0) == masks
        print(f"{name}: {right.float().mean():.1%} of pixels right")


if __name__ == "__main__":
    main(*sys.argv[1:])
