"""Adding to a float32 gradient from tensors that may have 16 bits, with no converted copy."""

from torch import Tensor

from pipetrain.kernels.arrays import Array, VectorIndex, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import minimum
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop

_STRIP = 4 * VECTOR_WIDTH  # Columns that are summed together.
_ROW_BLOCK = 64  # Rows that are summed apart, since one long sum loses digits.


def add_(target: Tensor, x: Tensor) -> None:
    """Compute `target += x`."""
    assert target.shape == x.shape
    size = x.numel()
    _add(task_count(size, size), target, x.contiguous(), size)


def add_column_sums_(target: Tensor, x: Tensor) -> None:
    """Compute `target += x.sum(0)`."""
    rows, width = x.shape
    assert target.shape == (width,)
    strips = -(-width // _STRIP)
    _add_column_sums(task_count(rows * width, strips), target, x.contiguous(), rows, width, strips)


@Kernel
def _add(task: KernelTask, target: Array, x: Array, size: Value) -> None:
    start, stop = task.range_of(size)
    for index in vector_loop(stop - start):
        (target + start)[index] += (x + start)[index]


@Kernel
def _add_column_sums(
    task: KernelTask, target: Array, x: Array, rows: Value, width: Value, strips: Value
) -> None:
    for first_row in loop(0, rows, _ROW_BLOCK):
        for strip in loop(*task.range_of(strips)):
            starts = [strip * _STRIP + offset for offset in range(0, _STRIP, VECTOR_WIDTH)]
            sums = [(VectorIndex.bounded(s, width), Variable(0.0, VECTOR_WIDTH)) for s in starts]
            for row in loop(first_row, minimum(rows, first_row + _ROW_BLOCK)):
                for index, total in sums:
                    total.value += (x + row * width)[index]
            for index, total in sums:
                target[index] += total.value
