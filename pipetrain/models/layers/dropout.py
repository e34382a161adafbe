"""Dropout that draws from the call's seed and never from a generator that lanes share."""

from functools import cache

import torch
from torch import Tensor

from pipetrain import kernels
from pipetrain.kernels.dropout import LEVELS, drop, kept_by_numpy
from pipetrain.models.layers.sublayer import Sublayer
from pipetrain.runtime.context import Context
from pipetrain.runtime.jit import can_compile


class Dropout(Sublayer):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.threshold = round(rate * LEVELS)
        self._kept = 1 - self.threshold / LEVELS

    @property
    def active(self) -> bool:
        return self.training and self.threshold > 0

    def forward(self, context: Context, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + dropout(x)`, which may overwrite x. The tape gets the way back to x."""
        if not self.active:
            return x if residual is None else residual + x
        if kernels.takes(x):
            seed, threshold, given = context.next_seed(), self.threshold, x.dtype
            if context.tape is not None:
                context.tape.append(lambda gradient: drop(gradient, seed, threshold, given))
            return drop(x, seed, threshold, given if residual is None else residual.dtype, residual)
        mask = self.mask(context, x)
        if context.tape is not None:
            context.tape.append(lambda gradient: gradient.to(mask.dtype) * mask)
        if residual is None:
            return x * mask
        if residual.dtype == x.dtype:
            return torch.addcmul(residual, x, mask)
        # In 16 bits the mask's scale is rounded, and the sum makes up for that.
        return torch.add(residual, x.mul_(mask), alpha=1 / (self._kept * self._scale(x)))

    def mask(self, context: Context, like: Tensor) -> Tensor:
        """Zeros, and the scale for what is kept."""
        seed = context.next_seed()
        if like.is_cpu and not can_compile():
            mask = kept_by_numpy(like.shape, seed, self.threshold).to(like.dtype)
        elif like.is_cpu:
            ones = torch.ones(like.shape, dtype=torch.float32)
            mask = drop(ones, seed, self.threshold, ones.dtype).sign_().to(like.dtype)
        else:
            mask = torch.empty_like(like, memory_format=torch.contiguous_format)
        if like.is_cuda:
            mask.bernoulli_(self._kept, generator=torch.Generator(like.device).manual_seed(seed))
        return mask.mul_(self._scale(like))

    def _scale(self, like: Tensor) -> float:
        return _rounded(self._kept and 1 / self._kept, like.dtype)


@cache
def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype, device="cpu").item()
