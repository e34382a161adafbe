"""Mathematical functions and reductions of a kernel's values."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pipetrain.kernels.arrays import Array, vector_loop
from pipetrain.kernels.language import (
    VECTOR_WIDTH,
    Number,
    Value,
    Variable,
    broadcast_all,
    constant,
    emit,
    intrinsic,
    loop,
    shuffle,
    where,
)

_Integer = TypeVar("_Integer", int, Value)
_ROUNDER = 1.5 * 2**23  # A sum with this is a whole number, which stands in its lowest bits.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375  # The first part's multiples are exact.
_TANH_SERIES = 1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835
_MIN_EXPONENT = -69.0  # Below 1e-30, results would soon be subnormal, and those are slow.


def fma(a: Number, b: Number, c: Number) -> Value:
    """Return `a * b + c`, as a fused multiply-add."""
    values = broadcast_all(a, b, c)
    return intrinsic("fmuladd", "float", values[0].width, *values)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", "float", x.width, x)


def log(x: Value) -> Value:
    return intrinsic("log", "float", x.width, x)


def round_to_int32(x: Value) -> Value:
    """Return the nearest integer, with ties to even, of an x whose size is below 2**22."""
    return (x + _ROUNDER).cast("i32", "bitcast") - constant(_ROUNDER).cast("i32", "bitcast")


def exp(x: Value) -> Value:
    """Return the exponential of an x that is at most 0, within one unit of the last place."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    power_of_two, remainder = shifted - _ROUNDER, x
    for part in _LOG_2:
        remainder = fma(power_of_two, -part, remainder)
    series: Number = 1 / math.factorial(7)
    for power in reversed(range(7)):
        series = fma(series, remainder, 1 / math.factorial(power))
    scale = ((shifted.cast("i32", "bitcast") + 127) << 23).cast("float", "bitcast")
    return where(x < _MIN_EXPONENT, 0.0, scale * series)


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent. Near 0, where `1 - exp` loses digits, a series gives it."""
    size, square = where(x < 0, 0 - x, x), x * x
    decay = exp(size * -2)
    far = (1 - decay) / (1 + decay)
    series: Number = _TANH_SERIES[-1]
    for coefficient in reversed(_TANH_SERIES[:-1]):
        series = fma(series, square, coefficient)
    return where(size < 0.25, x * series, where(x < 0, 0 - far, far))


def maximum(a: Value, b: Number) -> Value:
    return where(a > b, a, b)


def minimum(a: Value, b: Number) -> Value:
    return where(a < b, a, b)


def round_up(number: _Integer, multiple: int = VECTOR_WIDTH) -> _Integer:
    """Round an integer up to a multiple, by default to whole vectors."""
    return (number + (multiple - 1)) // multiple * multiple


def reduce_vector(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Sum or otherwise combine a vector's elements, always in the same order."""
    while (half := vector.width // 2) > 0:
        low, high = (shuffle(vector, vector, range(first, first + half)) for first in (0, half))
        vector = combine(low, high)
    return vector.element(0)


def reduce_vectors(vectors: Sequence[Value]) -> Value:
    """Return the vector of these vectors' sums, in fewer shuffles than one at a time would take.

    Their number is a power of two, and each is summed in the order of `reduce_vector`.
    """
    count, size = len(vectors), vectors[0].width
    while size > 1:  # Each vector holds the partial sums of one or more, `size` of each.
        size, is_last = size // 2, len(vectors) == 1
        pairs = [(vectors[0],) * 2] if is_last else zip(vectors[::2], vectors[1::2], strict=True)
        length = vectors[0].width * (1 if is_last else 2)
        low, high = ([n for n in range(length) if n // size % 2 == half] for half in (0, 1))
        vectors = [shuffle(a, b, low) + shuffle(a, b, high) for a, b in pairs]
    assert vectors[0].width == count
    return vectors[0]


def concatenate(first: Value, second: Value) -> Value:
    return shuffle(first, second, range(2 * first.width))


def any_true(conditions: Value) -> Value:
    return intrinsic("vector.reduce.or", "i1", 0, conditions)


def true_places(conditions: Value) -> Iterator[Value]:
    """Loop over the places at which a vector of conditions is true, in order."""
    mask = emit(f"bitcast {conditions} to i{conditions.width}", f"i{conditions.width}")
    bits = Variable(mask.cast("i64", "zext"))
    for _ in loop(0, intrinsic("ctpop", "i64", 0, bits.value)):
        remaining = bits.value
        yield intrinsic("cttz", "i64", 0, remaining, constant(0, "i1"))
        bits.value = remaining & (remaining - 1)


def row_max(row: Array, length: Value) -> Value:
    """Return the largest of an array's first `length` elements."""
    largest = Variable(-math.inf, VECTOR_WIDTH)
    for index in vector_loop(length):
        largest.value = maximum(index.fill_masked(row[index], -math.inf), largest.value)
    return reduce_vector(largest.value, maximum)


def transpose_8x8(rows: Sequence[Value]) -> list[Value]:
    """Transpose eight vectors of eight. Each of the 24 shuffles is one AVX instruction.

    Wider vectors are several such squares side by side, and each is transposed where it is.
    """
    vectors, width = list(rows), rows[0].width
    for low, high, order in (
        ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15], (0, 1, 2, 3, 4, 5, 6, 7)),
        ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15], (0, 2, 1, 3, 4, 6, 5, 7)),
        ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], (0, 4, 1, 5, 2, 6, 3, 7)),
    ):
        pairs = zip(order[::2], order[1::2], strict=True)
        halves = [
            [square + n // 8 * width + n % 8 for square in range(0, width, 8) for n in half]
            for half in (low, high)
        ]
        vectors = [shuffle(vectors[a], vectors[b], half) for a, b in pairs for half in halves]
    return vectors[::2] + vectors[1::2]
