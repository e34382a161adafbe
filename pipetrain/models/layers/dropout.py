"""Dropout that draws from the call's seed and never from a generator that lanes share."""

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.runtime.context import Context

_LEVELS = 1 << 16


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self._threshold = round(rate * _LEVELS)
        self._kept = 1 - self._threshold / _LEVELS

    @property
    def active(self) -> bool:
        return self.training and self._threshold > 0

    def forward(self, context: Context, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + dropout(x)`, in one pass."""
        if not self.active:
            return x if residual is None else residual + x
        mask = self._mask(context.next_seed(), x)
        if residual is None:
            return x * mask.div_(self._kept)
        return torch.addcmul(residual, x, mask, value=1 / self._kept)

    def _mask(self, seed: int, like: Tensor) -> Tensor:
        if like.is_meta:
            return like.new_empty(like.shape)
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(seed)
            return like.new_empty(like.shape).bernoulli_(self._kept, generator=generator)
        # Four draws from each 64-bit word: several times faster than torch's CPU generator.
        count = like.numel()
        draws = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
        kept = (draws >= self._threshold).view(np.uint8)
        return torch.from_numpy(kept).view(like.shape).to(like.dtype)
