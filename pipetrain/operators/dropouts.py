"""Dropout that draws from a seed, and never from a generator that lanes share."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.kernels import dropout as kernel
from pipetrain.operators.dispatch import FastFunction, Operator


class DropoutMask(NamedTuple):
    """Which elements are dropped. No tensor is stored, since the seed gives it again."""

    seed: int
    threshold: int
    """The rate, in steps of 1 / 65,536."""

    @staticmethod
    def threshold_for(rate: float) -> int:
        return round(rate * kernel.LEVELS)

    @property
    def keep_rate(self) -> float:
        return 1 - self.threshold / kernel.LEVELS

    @property
    def scale(self) -> float:
        """The factor for the elements that are kept."""
        return 1 / self.keep_rate if self.keep_rate else 0.0

    def draw(self, like: Tensor, first_row: int = 0, total_rows: int | None = None) -> Tensor:
        """Return a tensor of the shape of `like` that is true for the elements to keep.

        `like` may be a block of rows, [..., rows, columns], of a tensor that has `total_rows`.
        """
        if like.is_cpu:
            offsets: np.ndarray = np.arange(like.numel(), dtype=np.uint32)
            if total_rows is not None:
                rows, columns = like.shape[-2:]
                offsets = offsets.reshape(-1, rows * columns)
                skipped = first_row + np.arange(len(offsets))[:, None] * (total_rows - rows)
                offsets += (skipped * columns).astype(np.uint32)
            keep = kernel.hash_with_numpy(offsets, self.seed) >= self.threshold
            return torch.from_numpy(keep).view(like.shape)
        mask = torch.empty(like.shape, dtype=torch.bool, device=like.device)
        if like.is_meta:
            return mask
        generator = torch.Generator(like.device).manual_seed(self.seed + first_row)
        return mask.bernoulli_(self.keep_rate, generator=generator)


@Operator
def dropout(x: Tensor, mask: DropoutMask, residual: Tensor | None) -> Tensor:
    """Return `residual + dropout(x)`, or `dropout(x)` without a residual."""
    kept = x * mask.draw(x)
    return kept * mask.scale if residual is None else torch.add(residual, kept, alpha=mask.scale)


class KernelDropout(FastFunction):
    """Dropout and the residual sum in one pass. The backward pass hashes the mask again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: DropoutMask, residual: Tensor | None) -> Tensor:
        ctx.mask, ctx.dtype = mask, x.dtype
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        return kernel.dropout(x, residual, mask.seed, mask.threshold, dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad_x, _, needs_grad_residual = ctx.needs_input_grad
        seed, threshold = ctx.mask
        grad_x = None
        if needs_grad_x:
            grad_x = kernel.dropout(grad_output, None, seed, threshold, ctx.dtype)
        return grad_x, None, grad_output if needs_grad_residual else None
