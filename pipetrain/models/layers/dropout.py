"""Dropout that draws from the call's seed and never from a generator that lanes share."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.runtime.context import Context

_LEVELS = 1 << 16
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self._threshold = round(rate * _LEVELS)
        self._kept = 1 - self._threshold / _LEVELS

    @property
    def active(self) -> bool:
        return self.training and self._threshold > 0

    def forward(self, context: Context, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + dropout(x)`, which may overwrite x. The tape gets the way back to x."""
        if not self.active:
            return x if residual is None else residual + x
        mask = self.mask(context, x)
        if context.tape is not None:
            context.tape.append(lambda gradient: gradient.to(mask.dtype) * mask)
        if residual is None:
            return x * mask
        if residual.dtype == x.dtype:
            return torch.addcmul(residual, x, mask)
        # In 16 bits the mask's scale is rounded, and the sum makes up for that.
        rounded, _ = _scale(self._kept, x.dtype)
        return torch.add(residual, x.mul_(mask), alpha=1 / (self._kept * rounded))

    def mask(self, context: Context, like: Tensor) -> Tensor:
        """Zeros, and the scale for what is kept."""
        seed, (scale, bits) = context.next_seed(), _scale(self._kept, like.dtype)
        mask = torch.empty_like(like, memory_format=torch.contiguous_format)
        if like.is_meta:
            return mask
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(seed)
            return mask.bernoulli_(self._kept, generator=generator).mul_(scale)
        # Four draws from each 64-bit word: several times faster than torch's CPU generator.
        count = like.numel()
        draws = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
        kept = (draws >= self._threshold).reshape(like.shape)
        # numpy has no bf16, and torch converts to it slowly.
        np.multiply(kept, bits, out=mask.view(_INTEGERS[mask.itemsize]).numpy())
        return mask


@cache
def _scale(kept: float, dtype: torch.dtype) -> tuple[float, np.ndarray]:
    """As that precision holds it, and its bits as an integer."""
    scale = torch.tensor(kept and 1 / kept, dtype=dtype, device="cpu")
    return scale.item(), scale.view(_INTEGERS[dtype.itemsize]).numpy()
