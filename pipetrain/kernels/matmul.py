"""Matrix multiplication in float32, for processors on which torch's library leaves speed unused.

This is Goto's GEMM. A block of the right matrix is packed to stay in the L2 cache, a few rows of
the left one stay in L1, and a tile of the result stays in registers.
"""

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, Matrix, VectorIndex, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask
from pipetrain.kernels.functions import fma, minimum, round_up, transpose_8x8
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when, where

BLOCK_DEPTH, _BLOCK_COLUMNS, _BLOCK_ROWS = 256, 256, 48
LEFT_STRIDE = BLOCK_DEPTH + VECTOR_WIDTH  # A power of two would crowd the cache's sets.
_UNROLL = 4


def matmul(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_left: bool = False,
    transpose_right: bool = False,
    accumulate: bool = False,
) -> Tensor:
    """Compute `out = left @ right + bias`, or with `accumulate` `out += left @ right`.

    `out` is float32, and the others may be bfloat16.
    """
    rows, columns = out.shape
    depth = left.shape[not transpose_left]
    assert out.dtype == torch.float32 and depth and left.shape[transpose_left] == rows
    assert right.shape == ((columns, depth) if transpose_right else (depth, columns))
    assert bias is None or bias.shape == (columns,)
    threads, column_blocks = torch.get_num_threads(), -(-columns // _BLOCK_COLUMNS)
    # Each group of rows packs the right matrix again, so there are just enough to share the work.
    row_groups = 1 if column_blocks >= 4 * threads else threads // math.gcd(column_blocks, threads)
    _matmul(
        *(column_blocks * row_groups, out, left, right, bias, rows, columns, depth, row_groups),
        scratch=_BLOCK_ROWS * LEFT_STRIDE + BLOCK_DEPTH * _BLOCK_COLUMNS,
        transpose_left=transpose_left,
        transpose_right=transpose_right,
        accumulate=accumulate,
        tile=tile_shape(),
    )
    return out


@cache
def tile_shape() -> tuple[int, int]:
    """Return the rows and the vectors of a tile that fills three quarters of the registers."""
    return (12, 2) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (6, 1)


@Kernel
def _matmul(
    task: KernelTask,
    out: Array,
    left: Array,
    right: Array,
    bias: Array | None,
    rows: Value,
    columns: Value,
    depth: Value,
    row_groups: Value,
    transpose_left: bool,
    transpose_right: bool,
    accumulate: bool,
    tile: tuple[int, int],
) -> None:
    height, width = tile[0], tile[1] * VECTOR_WIDTH
    packed_left, packed_right = task.scratch, task.scratch + _BLOCK_ROWS * LEFT_STRIDE
    first_row, last_row = share(rows, height, task.number % row_groups, row_groups)
    first_column, last_column = share(
        columns, width, task.number // row_groups, task.count // row_groups
    )
    block_columns = last_column - first_column
    for inner in loop(0, depth, BLOCK_DEPTH):
        block_depth = minimum(depth - inner, BLOCK_DEPTH)
        if transpose_right:
            source = Matrix(right + first_column * depth + inner, depth)
            pack_transposed(packed_right, source, block_depth, block_columns, width)
        else:
            source = Matrix(right + inner * columns + first_column, columns)
            _pack(packed_right, source, block_depth, block_columns, width)
        for block in loop(first_row, last_row, _BLOCK_ROWS):
            block_rows = minimum(last_row - block, _BLOCK_ROWS)
            if transpose_left:
                source = Matrix(left + inner * rows + block, rows)
                _pack(packed_left, source, block_depth, block_rows, _BLOCK_ROWS)
            else:
                for row in loop(0, _BLOCK_ROWS):
                    left_row = left + (block + minimum(row, block_rows - 1)) * depth + inner
                    for index in vector_loop(block_depth):
                        packed_row = packed_left + row * LEFT_STRIDE
                        packed_row[VectorIndex(index.start)] = left_row[index]
            for row in loop(0, block_rows, height):
                for column in loop(0, block_columns, width):
                    target = Matrix(out + (block + row) * columns + first_column + column, columns)
                    for n, offset in product(range(height), range(0, width, VECTOR_WIDTH)):
                        (target(n) + offset).prefetch()
                    if transpose_left:
                        tile_left = Matrix(packed_left + row, _BLOCK_ROWS)
                    else:
                        tile_left = Matrix(packed_left + row * LEFT_STRIDE, LEFT_STRIDE)
                    tile_right = Matrix(packed_right + column * BLOCK_DEPTH, width)
                    sums = multiply_tile(tile_left, tile_right, block_depth, tile, transpose_left)
                    tile_bias = None if bias is None else bias + first_column + column
                    overwrites = None if accumulate else inner.equals(0)
                    size = block_rows - row, block_columns - column
                    _store_tile(target, sums, *size, tile_bias, overwrites)


def share(length: Value, unit: int, number: Value, count: Value) -> tuple[Value, Value]:
    """Return the bounds of one of `count` shares of `length`, cut at multiples of `unit`."""
    units = (length + (unit - 1)) // unit
    return units * number // count * unit, minimum(units * (number + 1) // count * unit, length)


def _pack(packed: Array, source: Matrix, depth: Value, columns: Value, width: int) -> None:
    """Copy a [depth, columns] matrix into strips of `width` columns, padded with zeros."""
    for inner in loop(0, depth):
        row = source(inner)
        for column in loop(0, columns, width):
            strip_row = packed + column * BLOCK_DEPTH + inner * width
            for offset in range(0, width, VECTOR_WIDTH):
                (row + 8 * source.stride + column + offset).prefetch()
                strip_row[VectorIndex(offset)] = row[VectorIndex.bounded(column + offset, columns)]


def pack_transposed(
    packed: Array, source: Matrix, depth: Value, columns: Value, width: int
) -> None:
    """Make the strips of `_pack` from a [columns, depth] matrix. The last row pads them."""
    for first in loop(0, round_up(columns, width), 8):
        eight_rows = [source(minimum(first + row, columns - 1)) for row in range(8)]
        strip = packed + first // width * width * BLOCK_DEPTH + first % width
        for index in vector_loop(depth, 8):
            for row in eight_rows:
                (row + 8 * source.stride + index.start).prefetch()
            for offset, column in enumerate(transpose_8x8([row[index] for row in eight_rows])):
                strip[VectorIndex((index.start + offset) * width, width=8)] = column


def multiply_tile(
    left: Matrix,
    right: Matrix,
    depth: Value,
    tile: tuple[int, int],
    left_is_transposed: bool = False,
    upcoming: Array | None = None,
) -> list[list[Value]]:
    """Return one tile of the product of two float32 matrices, as rows of vectors.

    Meanwhile, as many elements of `upcoming` are prefetched as the tile reads of `left`.
    """
    height, vectors = tile
    sums = [[Variable(0.0, VECTOR_WIDTH) for _ in range(vectors)] for _ in range(height)]
    inner_stride, row_stride = (left.stride, 1) if left_is_transposed else (1, left.stride)
    unrolled = depth // _UNROLL * _UNROLL
    for start, stop, step in ((0, unrolled, _UNROLL), (unrolled, depth, 1)):
        for inner in loop(start, stop, step):
            lefts, rights = left.start + inner * inner_stride, right(inner)
            if upcoming:
                for offset in range(0, step * height, VECTOR_WIDTH):
                    (upcoming + inner * height + offset).prefetch(level=2)
            for n in range(step):
                starts = [n * right.stride + vector * VECTOR_WIDTH for vector in range(vectors)]
                right_vectors = [rights[VectorIndex(start)] for start in starts]
                for row, row_sums in enumerate(sums):
                    factor = lefts[n * inner_stride + row * row_stride]
                    for vector, total in zip(right_vectors, row_sums, strict=True):
                        total.value = fma(factor, vector, total.value)
    return [[total.value for total in row_sums] for row_sums in sums]


def _store_tile(
    target: Matrix,
    sums: list[list[Value]],
    rows: Value,
    columns: Value,
    bias: Array | None,
    overwrites: Value | None,
) -> None:
    """Add a tile to the target or, if `overwrites` is true, store its sum with the bias."""

    def store_row(row: int, indices: list[VectorIndex]) -> None:
        target_row = target(row)
        for index, value in zip(indices, sums[row], strict=True):
            before = target_row[index]
            if overwrites is not None:
                before = where(overwrites, bias[index] if bias else 0.0, before)
            target_row[index] = before + value

    starts = range(0, len(sums[0]) * VECTOR_WIDTH, VECTOR_WIDTH)
    for is_full in (True, False):  # Masks are slow, so only a tile at the edge has them.
        with when((columns >= starts.stop).equals(int(is_full))):
            indices = [
                VectorIndex(s) if is_full else VectorIndex.bounded(s, columns) for s in starts
            ]
            for row in range(len(sums)):
                with when(rows > row):
                    store_row(row, indices)
