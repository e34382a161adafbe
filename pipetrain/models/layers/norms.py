"""Normalisation as a layer."""

import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.stack import Stack
from pipetrain.runtime.context import Context


class LayerNorm(nn.Module):
    """LayerNorm, or RMSNorm where the stack asks for it."""

    def __init__(self, stack: Stack, width: int | None = None) -> None:
        super().__init__()
        width = width or stack.embed_dim
        self.eps, self.is_zero_centered = stack.norm_eps, stack.zero_centered_norm
        self.weight = nn.Parameter((torch.zeros if self.is_zero_centered else torch.ones)(width))
        self.bias = None if stack.rms_norm else nn.Parameter(torch.zeros(width))

    @property
    def gain(self) -> Tensor:
        """What the normalised numbers are multiplied by."""
        return 1 + self.weight if self.is_zero_centered else self.weight

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.gain, self.bias, self.eps)

    def for_linear(self, context: Context, x: Tensor) -> ops.LinearInput:
        """Return the norm for a `Linear` to read. In decoding, that computes it on the way."""
        return ops.Normalized(x, self.gain, self.bias, self.eps) if context.is_decoding else self(x)


def optional_norm(stack: Stack, wanted: bool) -> nn.Module:
    """Return a LayerNorm if it is wanted, or else the identity."""
    return LayerNorm(stack) if wanted else nn.Identity()
