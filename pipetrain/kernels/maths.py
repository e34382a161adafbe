"""Functions of a kernel's values."""

import math
import operator
from collections.abc import Callable, Sequence

from pipetrain.kernels.arrays import Array, across
from pipetrain.kernels.language import (
    LANES,
    Number,
    Value,
    Variable,
    alike,
    call,
    emit,
    shuffle,
    where,
)

_ROUNDER = 1.5 * 2**23  # A sum with this is a whole number, which stands in its lowest bits.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375  # The first part's multiples are exact.
_LEAST_POWER = -69.0  # Below 1e-30, results would soon be subnormal, and those are slow.


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    values = alike(a, b, c)
    return call("fmuladd", "float", values[0].lanes, *values)


def square_root(x: Value) -> Value:
    return call("sqrt", "float", x.lanes, x)


def log(x: Value) -> Value:
    return call("log", "float", x.lanes, x)


def exp(x: Value) -> Value:
    """For x up to 0, within a unit of the last place."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    twos, rest = shifted - _ROUNDER, x
    for part in _LOG_2:
        rest = multiply_add(twos, -part, rest)
    series: Number = 1 / math.factorial(7)
    for power in reversed(range(7)):
        series = multiply_add(series, rest, 1 / math.factorial(power))
    scale = ((shifted.to("i32", "bitcast") + 127) << 23).to("float", "bitcast")
    return where(x < _LEAST_POWER, 0.0, scale * series)


def larger(a: Value, b: Number) -> Value:
    return where(a > b, a, b)


def smaller(a: Value, b: Number) -> Value:
    return where(a < b, a, b)


def total(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Of its lanes, always in the same order."""
    while (half := vector.lanes // 2) > 0:
        low, high = (shuffle(vector, vector, range(first, first + half)) for first in (0, half))
        vector = combine(low, high)
    return emit(f"extractelement {vector}, i32 0", vector.kind)


def anywhere(conditions: Value) -> Value:
    return call("vector.reduce.or", "i1", 0, conditions)


def highest(row: Array, length: Value) -> Value:
    found = Variable(-math.inf, LANES)
    for at in across(length):
        found.value = larger(at.only(row[at], -math.inf), found.value)
    return total(found.value, larger)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Of eight vectors of eight. Each of the 24 shuffles is one instruction of AVX."""
    found = list(rows)
    for low, high, pairs in (
        ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15], (0, 1, 2, 3, 4, 5, 6, 7)),
        ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15], (0, 2, 1, 3, 4, 6, 5, 7)),
        ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], (0, 4, 1, 5, 2, 6, 3, 7)),
    ):
        both = zip(pairs[::2], pairs[1::2], strict=True)
        found = [shuffle(found[a], found[b], picks) for a, b in both for picks in (low, high)]
    return found[::2] + found[1::2]
