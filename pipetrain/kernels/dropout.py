"""Dropout with no stored mask: whether an element is kept is a hash of the seed and its offset."""

import numpy as np
import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.language import Value, int32, where

LEVELS = 1 << 16
"""The hash has so many values. An element is dropped if its hash is below a threshold."""
_MULTIPLIERS = 0x7FEB352D, 0x846CA68B  # Of Wellons' lowbias32 hash.


def dropout(
    x: Tensor, residual: Tensor | None, seed: int, threshold: int, dtype: torch.dtype
) -> Tensor:
    """Return `residual + dropout(x)` in `dtype`."""
    assert residual is None or residual.shape == x.shape
    x = x.contiguous()
    output, size = torch.empty_like(x, dtype=dtype), x.numel()
    residual = None if residual is None else residual.contiguous()
    _dropout(task_count(size, size), x, residual, output, size, seed, threshold)
    return output


def hash_with_numpy(offsets: np.ndarray, seed: int) -> np.ndarray:
    """Return the hashes that `dropout_factors` gives these uint32 offsets, without a kernel."""
    bits = offsets + np.uint32(seed & 0xFFFFFFFF)
    bits = (bits ^ (bits >> 16)) * np.uint32(_MULTIPLIERS[0])
    bits ^= np.uint32(seed >> 32)
    bits = (bits ^ (bits >> 15)) * np.uint32(_MULTIPLIERS[1])
    return bits >> 16


def dropout_factors(offsets: Value, seed: Value, threshold: Value) -> Value:
    """Return 0 for each element that is dropped, and 1 / (1 - rate) for each that is kept."""
    # The seed gives two keys. With one, a mask would be a shift of any other.
    bits = offsets + int32(seed)
    bits = (bits ^ (bits >> 16)) * _MULTIPLIERS[0]
    bits ^= int32(seed >> 32)
    bits = (bits ^ (bits >> 15)) * _MULTIPLIERS[1]
    scale = LEVELS / (LEVELS - threshold).cast("float", "sitofp")
    return where((bits >> 16) >= int32(threshold), scale, 0.0)


@Kernel
def _dropout(
    task: KernelTask,
    x: Array,
    residual: Array | None,
    output: Array,
    size: Value,
    seed: Value,
    threshold: Value,
) -> None:
    start, stop = task.range_of(size)
    for index in vector_loop(stop - start):
        index = index._replace(start=start + index.start)
        dropped = x[index] * dropout_factors(index.offsets, seed, threshold)
        output[index] = dropped if residual is None else residual[index] + dropped
