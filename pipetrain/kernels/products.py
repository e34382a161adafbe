"""Matrix products in float32, for processors on which torch's library leaves speed unused.

This is Goto's scheme. A block of the right matrix is packed to stay in the second cache, a few rows
of the left one stay in the first, and a tile of the result stays in registers.
"""

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, Span, across
from pipetrain.kernels.compiler import Kernel, Part
from pipetrain.kernels.language import LANES, Value, Variable, loop, when, where
from pipetrain.kernels.maths import multiply_add, smaller, transposed

_DEPTH, _COLUMNS, _ROWS = 256, 256, 48  # Of a block.
_ROW = _DEPTH + LANES  # The stride of packed rows. A power of two would crowd the cache's sets.
_UNROLLED = 4


def multiply(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    flip_left: bool = False,
    flip_right: bool = False,
    adding: bool = False,
) -> Tensor:
    """`out = left @ right + bias`, or `out += left @ right`. To flip is to transpose."""
    rows, columns = out.shape
    depth = left.shape[not flip_left]
    assert depth and left.shape[flip_left] == rows
    assert right.shape == ((columns, depth) if flip_right else (depth, columns))
    threads, blocks = torch.get_num_threads(), -(-columns // _COLUMNS)
    # Each run of rows packs the right matrix again, so there are only enough to even out the work.
    runs = 1 if blocks >= 4 * threads else threads // math.gcd(blocks, threads)
    _multiply(
        *(blocks * runs, out, left, right, bias, rows, columns, depth, runs),
        flip_left=flip_left,
        flip_right=flip_right,
        adding=adding,
        tile=_tile(),
    )
    return out


@cache
def _tile() -> tuple[int, int]:
    """Rows and vectors that fill three quarters of the registers."""
    return (12, 2) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (6, 1)


@Kernel
def _multiply(
    part: Part,
    out: Array,
    left: Array,
    right: Array,
    bias: Array | None,
    rows: Value,
    columns: Value,
    depth: Value,
    runs: Value,
    flip_left: bool,
    flip_right: bool,
    adding: bool,
    tile: tuple[int, int],
) -> None:
    height, width = tile[0], tile[1] * LANES
    lefts, rights = Array.scratch(_ROWS * _ROW), Array.scratch(_DEPTH * _COLUMNS)
    first_row, last_row = _share(rows, height, part.number % runs, runs)
    first_column, last_column = _share(columns, width, part.number // runs, part.count // runs)
    count, out = last_column - first_column, out + first_column
    for inner in loop(0, depth, _DEPTH):
        deep = smaller(depth - inner, _DEPTH)
        if flip_right:
            _pack_flipped(rights, right + first_column * depth + inner, depth, deep, count, width)
        else:
            _pack(rights, right + inner * columns + first_column, columns, deep, count, width)
        for block in loop(first_row, last_row, _ROWS):
            high = smaller(last_row - block, _ROWS)
            if flip_left:
                _pack(lefts, left + inner * rows + block, rows, deep, high, _ROWS)
            else:
                for row in loop(0, _ROWS):
                    source = left + (block + smaller(row, high - 1)) * depth + inner
                    for at in across(deep):
                        (lefts + row * _ROW)[Span(at.start)] = source[at]
            for row in loop(0, high, height):
                for column in loop(0, count, width):
                    target = out + (block + row) * columns + column
                    for n, lane in product(range(height), range(0, width, LANES)):
                        (target + n * columns + lane).prefetch()
                    own = lefts + (row if flip_left else row * _ROW)
                    sums = _tile_sums(own, rights + column * _DEPTH, deep, tile, flip_left)
                    start = None if bias is None else bias + first_column + column
                    is_first = None if adding else inner.equals(0)
                    _store(target, columns, sums, high - row, count - column, start, is_first)


def _share(length: Value, unit: int, number: Value, count: Value) -> tuple[Value, Value]:
    units = (length + (unit - 1)) // unit
    return units * number // count * unit, smaller(units * (number + 1) // count * unit, length)


def _pack(into: Array, source: Array, stride: Value, deep: Value, count: Value, width: int) -> None:
    """`deep` rows of `count` numbers become strips of `width`, filled up with zeros."""
    for inner in loop(0, deep):
        row = source + inner * stride
        for column in loop(0, count, width):
            strip = into + column * _DEPTH + inner * width
            for at in range(0, width, LANES):
                (row + 8 * stride + column + at).prefetch()
                strip[Span(at)] = row[Span.within(column + at, count)]


def _pack_flipped(
    into: Array, source: Array, stride: Value, deep: Value, count: Value, width: int
) -> None:
    """The same from `count` rows of `deep` numbers. The last row fills a strip up."""
    for first in loop(0, (count + (width - 1)) // width * width, 8):
        eight = [source + smaller(first + row, count - 1) * stride for row in range(8)]
        strip = into + first // width * width * _DEPTH + first % width
        for at in across(deep, 8):
            for row in eight:
                (row + 8 * stride + at.start).prefetch()
            for place, column in enumerate(transposed([row[at] for row in eight])):
                strip[Span((at.start + place) * width, lanes=8)] = column


def _tile_sums(
    left: Array, right: Array, deep: Value, tile: tuple[int, int], flipped: bool
) -> list[list[Value]]:
    height, vectors = tile
    sums = [[Variable(0.0, LANES) for _ in range(vectors)] for _ in range(height)]
    whole = deep // _UNROLLED * _UNROLLED
    for start, stop, step in ((0, whole, _UNROLLED), (whole, deep, 1)):
        for inner in loop(start, stop, step):
            lefts = left + inner * (_ROWS if flipped else 1)
            rights = right + inner * vectors * LANES
            for n in range(step):
                loaded = [rights[Span((n * vectors + v) * LANES)] for v in range(vectors)]
                for row, own in enumerate(sums):
                    factor = lefts[n * _ROWS + row if flipped else row * _ROW + n]
                    for vector, variable in zip(loaded, own, strict=True):
                        variable.value = multiply_add(factor, vector, variable.value)
    return [[variable.value for variable in own] for own in sums]


def _store(
    target: Array,
    stride: Value,
    sums: list[list[Value]],
    rows: Value,
    columns: Value,
    bias: Array | None,
    is_first: Value | None,
) -> None:
    """The first block of a sum replaces what is there. Masks are slow, so only edges have them."""

    def put(row: int, spans: list[Span]) -> None:
        own = target + row * stride
        for at, value in zip(spans, sums[row], strict=True):
            before = own[at]
            if is_first is not None:
                before = where(is_first, bias[at] if bias else 0.0, before)
            own[at] = before + value

    starts = range(0, len(sums[0]) * LANES, LANES)
    for is_full in (True, False):
        with when((columns >= starts.stop).equals(int(is_full))):
            spans = [Span(at) if is_full else Span.within(at, columns) for at in starts]
            for row in range(len(sums)):
                with when(rows > row):
                    put(row, spans)
