"""A linear layer for the few rows of a decoding step, where reading the weight takes much time.

The weight passes through once, and its next rows are fetched while these are multiplied.
"""

from itertools import product

import torch
from torch import Tensor

from pipetrain.kernels.arrays import BFLOAT16, Array, Matrix, VectorIndex, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask
from pipetrain.kernels.functions import fma, minimum, reduce_vector, round_up, transpose_8x8
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when
from pipetrain.kernels.matmul import (
    BLOCK_DEPTH,
    LEFT_STRIDE,
    multiply_tile,
    pack_transposed,
    share,
    tile_shape,
)

_STREAMED_ROWS = 24  # Whole tiles of either shape, and whole groups of 8 to transpose.
_MAX_DOTTED_ROWS = 8  # So few would leave most of a vector empty.
_DOTS = 4  # A tile of dot products has so many rows and columns.
_WEIGHTS_AHEAD = 256  # How far the dot products prefetch.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    (rows, depth), outputs = x.shape, weight.shape[0]
    assert depth and weight.shape[1] == depth and (bias is None or bias.shape == (outputs,))
    out, tasks, tile = x.new_empty(rows, outputs), torch.get_num_threads(), tile_shape()
    if rows <= _MAX_DOTTED_ROWS or outputs < _STREAMED_ROWS:
        tensors = out, x.float().contiguous(), weight.contiguous(), bias
        _dot_products(tasks, *tensors, rows, outputs, depth)
        return out
    padded_rows = round_up(rows, tile[1] * VECTOR_WIDTH)
    scratch = tile[0] * LEFT_STRIDE + (_STREAMED_ROWS + round_up(depth, BLOCK_DEPTH)) * padded_rows
    tensors = out, x.contiguous(), weight.contiguous(), bias
    _transposed_product(tasks, *tensors, rows, outputs, scratch=scratch, depth=depth, tile=tile)
    return out


@Kernel
def _dot_products(
    task: KernelTask,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    rows: Value,
    outputs: Value,
    depth: Value,
) -> None:
    """Take each result as a dot product, with vectors along the depth."""
    start, stop = task.range_of(outputs)
    spacing = (stop - start + _DOTS - 1) // _DOTS  # Memory serves several streams faster than one.
    for first in loop(start, start + spacing):
        columns = [minimum(first + n * spacing, stop - 1) for n in range(_DOTS)]
        weight_rows = [weight + column * depth for column in columns]
        for first_row in loop(0, rows, _DOTS):
            tile_rows = [minimum(first_row + n, rows - 1) for n in range(_DOTS)]
            x_rows = [x + row * depth for row in tile_rows]
            sums = [Variable(0.0, VECTOR_WIDTH) for _ in range(_DOTS * _DOTS)]
            for index in vector_loop(depth):
                for row in weight_rows:
                    (row + _WEIGHTS_AHEAD + index.start).prefetch(level=2)
                pairs = product([row[index] for row in x_rows], [row[index] for row in weight_rows])
                for total, (left, right) in zip(sums, pairs, strict=True):
                    total.value = fma(left, right, total.value)
            for total, (number, column) in zip(sums, product(tile_rows, columns), strict=True):
                dot = reduce_vector(total.value)
                out[number * outputs + column] = dot + bias[column] if bias else dot


@Kernel
def _transposed_product(
    task: KernelTask,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    rows: Value,
    outputs: Value,
    depth: int,
    tile: tuple[int, int],
) -> None:
    """Compute `out.T = weight @ x.T`, with vectors along the rows of x.

    A tile's rows of the weight lie apart, so the processor prefetches each as a stream of its own.
    """
    height, width = tile[0], tile[1] * VECTOR_WIDTH
    spacing, padded_rows = _STREAMED_ROWS // height, round_up(rows, width)
    widened = Matrix(task.scratch, LEFT_STRIDE)
    totals = Matrix(widened(height), padded_rows)  # A part of `out.T`.
    packed_x = Matrix(totals(_STREAMED_ROWS), padded_rows)
    for inner in loop(0, depth, BLOCK_DEPTH):
        block_depth = minimum(depth - inner, BLOCK_DEPTH)
        pack_transposed(packed_x(inner), Matrix(x + inner, depth), block_depth, rows, width)

    for start in loop(*share(outputs, _STREAMED_ROWS, task.number, task.count), _STREAMED_ROWS):
        first = minimum(start, outputs - _STREAMED_ROWS)  # The last part may repeat some rows.
        for place in loop(0, _STREAMED_ROWS * padded_rows, VECTOR_WIDTH):
            totals.start[VectorIndex(place)] = 0.0
        for offset in loop(0, spacing):
            tile_totals = Matrix(totals(offset), spacing * padded_rows)
            for inner in loop(0, depth, BLOCK_DEPTH):
                block_depth, upcoming = minimum(depth - inner, BLOCK_DEPTH), None
                left = Matrix(weight + (first + offset) * depth + inner, spacing * depth)
                if weight.dtype == BFLOAT16:
                    for row in loop(0, height):
                        for index in vector_loop(block_depth):
                            widened(row)[VectorIndex(index.start)] = left(row)[index]
                    left, next_part = widened, weight + (first + _STREAMED_ROWS) * depth
                    upcoming = next_part + (offset * depth + inner) * height
                _add_tiles(tile_totals, left, packed_x(inner), rows, block_depth, tile, upcoming)
        _store_transposed(Matrix(out, outputs), totals, bias, rows, first)


def _add_tiles(
    totals: Matrix,
    left: Matrix,
    packed: Array,
    columns: Value,
    depth: Value,
    tile: tuple[int, int],
    upcoming: Array | None,
) -> None:
    """Add a tile's height of rows times a packed block. The last tile may be narrower."""
    height, width = tile[0], tile[1] * VECTOR_WIDTH
    for column in loop(0, columns, width):
        strip = Matrix(packed + column * BLOCK_DEPTH, width)
        needed = minimum(round_up(columns - column), width)
        for vectors in range(1, tile[1] + 1):
            with when(needed.equals(vectors * VECTOR_WIDTH)):
                sums = multiply_tile(left, strip, depth, (height, vectors), upcoming=upcoming)
                for row, vector in product(range(height), range(vectors)):
                    totals(row)[VectorIndex(column + vector * VECTOR_WIDTH)] += sums[row][vector]


def _store_transposed(
    out: Matrix, totals: Matrix, bias: Array | None, rows: Value, first: Value
) -> None:
    """Write the rows of `totals` and the bias to the columns of `out` from `first` on."""
    for offset in loop(0, _STREAMED_ROWS, 8):
        columns = VectorIndex(first + offset, width=8)
        for row in loop(0, rows, 8):
            square = [totals(offset + n)[VectorIndex(row, width=8)] for n in range(8)]
            for n, values in enumerate(transpose_8x8(square)):
                with when(row + n < rows):
                    out(row + n)[columns] = values + bias[columns] if bias else values
