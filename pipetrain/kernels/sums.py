"""Adding to a float32 gradient from tensors that may have 16 bits, with no converted copy."""

from torch import Tensor

from pipetrain.kernels.arrays import Array, Span, across
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import LANES, Value, Variable, loop
from pipetrain.kernels.maths import smaller

_STRIP = 4 * LANES  # Columns that are summed together.
_RUN = 64  # Rows that are summed apart, since one long sum loses digits.


def add_to(target: Tensor, x: Tensor) -> None:
    assert target.shape == x.shape
    size = x.numel()
    _add(parts_for(size, size), target, x.contiguous(), size)


def add_rows_to(target: Tensor, x: Tensor) -> None:
    rows, width = x.shape
    assert target.shape == (width,)
    strips = -(-width // _STRIP)
    _add_rows(parts_for(rows * width, strips), target, x.contiguous(), rows, width, strips)


@Kernel
def _add(part: Part, target: Array, x: Array, size: Value) -> None:
    first, last = part.of(size)
    for at in across(last - first):
        (target + first)[at] += (x + first)[at]


@Kernel
def _add_rows(
    part: Part, target: Array, x: Array, rows: Value, width: Value, strips: Value
) -> None:
    for first in loop(0, rows, _RUN):
        for strip in loop(*part.of(strips)):
            spans = [Span.within(strip * _STRIP + at, width) for at in range(0, _STRIP, LANES)]
            sums = [Variable(0.0, LANES) for _ in spans]
            for row in loop(first, smaller(rows, first + _RUN)):
                for at, own in zip(spans, sums, strict=True):
                    own.value += (x + row * width)[at]
            for at, own in zip(spans, sums, strict=True):
                target[at] += own.value
