"""Turning a quantised matrix's codes into numbers, in one pass."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, VectorIndex, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.language import Value, emit, loop, when, where
from pipetrain.runtime.quantized import NF4_BLOCK, QuantizedRows, nf4_levels

_WIDTH = 8  # The codes in 32 bits, and the floats among which AVX2 picks in one instruction.
_SHIFTS = Value(f"<{', '.join(f'i32 {4 * (n ^ 1)}' for n in range(_WIDTH))}>", "i32", _WIDTH)


class _ReusedMemory(threading.local):
    """Each thread's one buffer for transient results.

    If each were allocated, a pass's activations would settle in the gaps that they leave, and the
    heap would grow to about the size of the unquantised matrices.
    """

    _buffer: Tensor | None = None

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        size = shape[0] * shape[1] * dtype.itemsize
        if self._buffer is None or len(self._buffer) < size:
            with torch.inference_mode(False):
                self._buffer = torch.empty(size, dtype=torch.uint8)
        return self._buffer[:size].view(dtype).view(shape)


_reused_memory = _ReusedMemory()


def dequantize(rows: QuantizedRows, dtype: torch.dtype, transient: bool = False) -> Tensor:
    empty: Callable[..., Tensor] = _reused_memory.empty if transient else torch.empty
    output = empty(rows.shape, dtype=dtype)
    codes, scales, size = rows.codes, rows.scales, output.numel()
    tasks = task_count(size, len(scales))
    if rows.kind == "nf4":
        _from_nf4(tasks, output, codes, scales, nf4_levels(output.device), size)
    else:
        _from_int8(tasks, output, codes, scales, *rows.shape)
    return output


@Kernel
def _from_int8(
    task: KernelTask, output: Array, codes: Array, scales: Array, rows: Value, columns: Value
) -> None:
    for row in loop(*task.range_of(rows)):
        scale, first = scales[row], row * columns
        for index in vector_loop(columns):
            (output + first)[index] = (codes + first)[index].cast("float", "sitofp") * scale


@Kernel
def _from_nf4(
    task: KernelTask, output: Array, codes: Array, scales: Array, levels: Array, size: Value
) -> None:
    halves = [levels[VectorIndex(start, width=_WIDTH)] for start in (0, _WIDTH)]
    words, whole_blocks = Array(codes.pointer, "i32"), size // NF4_BLOCK
    for block in loop(*task.range_of(whole_blocks)):
        scaled = [half * scales[block] for half in halves]
        for offset in range(0, NF4_BLOCK, _WIDTH):
            start = block * NF4_BLOCK + offset
            output[VectorIndex(start, width=_WIDTH)] = _look_up(scaled, words[start >> 3])
    with when(task.number.equals(0)):  # The last block may be short.
        for index in loop(whole_blocks * NF4_BLOCK, size):
            byte = codes[index >> 1].cast("i64", "zext")
            code = where((index & 1).equals(0), byte >> 4, byte & 15)
            output[index] = levels[code] * scales[whole_blocks]


def _look_up(halves: Sequence[Value], word: Value) -> Value:
    """Return the levels of the eight codes in a word. `halves` has levels 0 to 7, and 8 to 15."""
    codes = word >> _SHIFTS
    low, high = (_permute(half, codes & 7) for half in halves)
    return where((codes << 28) < 0, high, low)


def _permute(vector: Value, indices: Value) -> Value:
    """Return `vector[indices]`, spelled so that LLVM makes one instruction of it."""
    result = vector
    for place in range(_WIDTH):
        element = vector.element(indices.element(place))
        result = emit(f"insertelement {result}, {element}, i32 {place}", "float", _WIDTH)
    return result
