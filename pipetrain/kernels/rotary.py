"""Rotary positions in one pass. Rotating the other way gives the gradient."""

from torch import Tensor

from pipetrain.kernels.arrays import Array, unrolled_vectors, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import fma
from pipetrain.kernels.language import Value, loop


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, direction: float) -> Tensor:
    """Return the result of `operators.rotary` for the angles times `direction`, 1.0 or -1.0."""
    (rows, width), half = qkv.shape, cos.shape[1]
    assert cos.shape == sin.shape == (rows, half) and 2 * half * heads <= width
    output, inputs = qkv.new_empty(rows, width), (x.contiguous() for x in (qkv, cos, sin))
    _rotate(
        task_count(rows * width, rows), output, *inputs, rows, width, heads, direction, half=half
    )
    return output


@Kernel
def _rotate(
    task: KernelTask,
    output: Array,
    qkv: Array,
    cos: Array,
    sin: Array,
    rows: Value,
    width: Value,
    heads: Value,
    direction: Value,
    half: int,
) -> None:
    rotated = heads * (2 * half)
    for row in loop(*task.range_of(rows)):
        source, target = qkv + row * width, output + row * width
        for index in unrolled_vectors(half):
            cosine, sine = (cos + row * half)[index], (sin + row * half)[index] * direction
            for start in loop(0, rotated, 2 * half):
                first, second = (source + start)[index], (source + start + half)[index]
                (target + start)[index] = first * cosine - second * sine
                (target + start + half)[index] = fma(second, cosine, first * sine)
        for index in vector_loop(width - rotated):
            (target + rotated)[index] = (source + rotated)[index]
