"""Normalisation as a layer."""

import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.stack import Stack


class LayerNorm(nn.Module):
    """LayerNorm, or RMSNorm where the stack asks for it."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.eps = stack.norm_eps
        self.weight = nn.Parameter(torch.ones(stack.embed_dim))
        self.bias = None if stack.rms_norm else nn.Parameter(torch.zeros(stack.embed_dim))

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


def optional_norm(stack: Stack, wanted: bool) -> nn.Module:
    """Return a LayerNorm if it is wanted, or else the identity."""
    return LayerNorm(stack) if wanted else nn.Identity()
