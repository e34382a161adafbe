"""Dropout with no stored mask: whether an element is kept is a hash of the seed and its place."""

import numpy as np
import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, across
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import Value, where

LEVELS = 1 << 16
"""A rate is a threshold among so many."""
# These are Wellons' lowbias32.
_MULTIPLIERS = 0x7FEB352D, 0x846CA68B


def drop(
    x: Tensor, seed: int, threshold: int, dtype: torch.dtype, residual: Tensor | None = None
) -> Tensor:
    """`residual + dropout(x)`"""
    assert residual is None or residual.shape == x.shape
    x = x.contiguous()
    out, size = torch.empty_like(x, dtype=dtype), x.numel()
    residual = None if residual is None else residual.contiguous()
    _drop(parts_for(size, size), x, residual, out, size, seed, threshold)
    return out


def kept_by_numpy(shape: torch.Size, seed: int, threshold: int) -> Tensor:
    """True for the elements that `drop` keeps, without a kernel."""
    bits = np.arange(shape.numel(), dtype=np.uint32) + np.uint32(seed & 0xFFFFFFFF)
    bits = (bits ^ (bits >> 16)) * np.uint32(_MULTIPLIERS[0])
    bits ^= np.uint32(seed >> 32)
    bits = (bits ^ (bits >> 15)) * np.uint32(_MULTIPLIERS[1])
    return torch.from_numpy((bits >> 16) >= threshold).view(shape)


def factors(places: Value, seed: Value, threshold: Value) -> Value:
    """Zero for an element that is dropped, and the scale for one that is kept."""
    # The seed gives two keys. With one, a mask would be a shift of any other.
    bits = places + seed.to("i32", "trunc")
    bits = (bits ^ (bits >> 16)) * _MULTIPLIERS[0]
    bits ^= (seed >> 32).to("i32", "trunc")
    bits = (bits ^ (bits >> 15)) * _MULTIPLIERS[1]
    scale = LEVELS / (LEVELS - threshold).to("float", "sitofp")
    return where((bits >> 16) >= threshold.to("i32", "trunc"), scale, 0.0)


@Kernel
def _drop(
    part: Part,
    x: Array,
    residual: Array | None,
    out: Array,
    size: Value,
    seed: Value,
    threshold: Value,
) -> None:
    first, last = part.of(size)
    for at in across(last - first):
        at = at._replace(start=first + at.start)
        kept = x[at] * factors(at.places, seed, threshold)
        out[at] = kept if residual is None else residual[at] + kept
