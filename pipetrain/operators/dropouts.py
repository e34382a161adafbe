"""Dropout that draws from a seed, and never from a generator that lanes share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.kernels import dropout as kernel
from pipetrain.operators.dispatch import FastFunction, Operator

_thread = threading.local()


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


@contextmanager
def seed_device_generator(mask: DropoutMask | None, device: torch.device) -> Iterator[float]:
    """Yield the mask's rate, with the GPU's own generator seeded for a kernel that draws from it.

    Such a kernel drops other elements than `mask.draw` does, and the same ones every time.
    """
    if mask is None:
        yield 0.0
        return
    with _generator_lock(device):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(mask.seed)
        _thread.has_seeded = True
        try:
            yield 1 - mask.keep_rate
        finally:
            _thread.has_seeded = False


def device_generator_is_seeded() -> bool:
    """Return whether this thread is within `seed_device_generator`."""
    return getattr(_thread, "has_seeded", False)


@cache
def _generator_lock(device: torch.device) -> threading.Lock:
    return threading.Lock()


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


class GPUDropout(FastFunction):
    """Dropout, the residual sum and a change of precision in one launch, beside the mask's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: DropoutMask, residual: Tensor | None) -> Tensor:
        keep, ctx.scale, ctx.dtype = mask.draw(x), mask.scale, x.dtype
        ctx.save_for_backward(keep)
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        return _scale_kept(x, keep, ctx.scale, residual, dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad_x, _, needs_grad_residual = ctx.needs_input_grad
        grad_x = None
        if needs_grad_x:
            grad_x = _scale_kept(grad_output, ctx.saved_tensors[0], ctx.scale, None, ctx.dtype)
        return grad_x, None, grad_output if needs_grad_residual else None


def _scale_kept(
    x: Tensor, keep: Tensor, scale: float, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `residual + scale * keep * x` in `dtype`."""
    if residual is None and dtype == x.dtype:
        return torch.ops.aten.native_dropout_backward.default(x, keep, scale)
    residual = _zero(x.device) if residual is None else residual
    return torch.addcmul(residual, x, keep, value=scale, out=x.new_empty(x.shape, dtype=dtype))


@cache
def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)
