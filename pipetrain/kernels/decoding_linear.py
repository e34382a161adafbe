"""A linear layer for decoding, in floats or in integers, with a norm, a ReLU and a residual.

The weight is read once, a panel of rows at a time. A panel is transposed in the cache, and the next
is fetched while tiles of x are multiplied by it. Each result is summed in one fixed order, so a row
of x gets the same bits in any batch.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.kernels.arithmetic import FLOATS, Floats, has_wide_registers, integer_arithmetics
from pipetrain.kernels.arrays import Array, Matrix, VectorIndex
from pipetrain.kernels.compiler import Kernel, KernelTask
from pipetrain.kernels.functions import concatenate, minimum, round_up, transpose_8x8
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when, where
from pipetrain.kernels.layer_norm import normalize_row
from pipetrain.kernels.matmul import share
from pipetrain.runtime.quantized import INPUT_GROUP, QuantizedMatrix, Weight

NO_NORM = None, None, None

_MOST_INPUT_WORDS, _ENOUGH_ROWS = 1 << 17, 256  # A task's rows of x should stay in the L2 cache.
_MIN_SHARED_WORK = 1 << 18  # Fewer multiplications are not worth waking a thread for.
_SQUARE = 8  # The words of a row that are transposed at once.
_ROWS_AHEAD = 8  # A tile prefetches so many of the next panel's. More would slow it down.
_FEW_ROWS = 2  # So few get a small tile.


class Layout(NamedTuple):
    """The shape of a tile, and where its words lie."""

    arithmetic: Floats
    height: int
    vectors: int

    @property
    def width(self) -> int:
        """The outputs of a tile, and so the weight's rows in a panel."""
        return self.vectors * VECTOR_WIDTH

    @property
    def group_words(self) -> int:
        return INPUT_GROUP // self.arithmetic.per_word


@cache
def layout_for(dtype: torch.dtype, has_few_rows: bool) -> Layout:
    """Return the layout for a weight of this type. The usual tile fills most of the registers."""
    arithmetic = integer_arithmetics()[0] if dtype == torch.int8 else FLOATS
    if has_few_rows:
        return Layout(arithmetic, _FEW_ROWS, 1)
    return Layout(arithmetic, arithmetic.height, 4 if has_wide_registers() else 1)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype = torch.float32,
    relu: bool = False,
    residual: Tensor | None = None,
    norm: Sequence[Any] = NO_NORM,
) -> Tensor:
    """Return `residual + relu(norm(x) @ weight.T + bias)` in `dtype`.

    The weight is float32 or int8. `norm` has the further arguments of `layer_norm`.
    """
    (rows, depth), (outputs, weight_depth), scales = x.shape, weight.shape, None
    assert depth == weight_depth and (residual is None or residual.shape == (rows, outputs))
    if isinstance(weight, QuantizedMatrix):
        scales, weight = weight.scales, weight.codes
    tasks, sizes, options = _plan(rows, outputs, depth, weight.dtype, torch.get_num_threads())
    out, floor = torch.empty(rows, outputs, dtype=dtype), 0.0 if relu else -math.inf
    _linear(tasks, out, x, *norm, weight, scales, bias, floor, residual, *sizes, **options)
    return out


@lru_cache(4096)
def _plan(
    rows: int, outputs: int, depth: int, dtype: torch.dtype, threads: int
) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """Return the number of tasks, the kernel's last arguments and its keyword arguments."""
    layout, groups = layout_for(dtype, rows <= _FEW_ROWS), -(-depth // INPUT_GROUP)
    most_rows = max(_ENOUGH_ROWS, _MOST_INPUT_WORDS // (groups * layout.group_words))
    tasks = row_tasks = max(1, -(-rows // most_rows))
    if threads > 1 and rows * outputs * depth >= _MIN_SHARED_WORK:
        if 3 * rows > outputs:  # Each task prepares its rows and its panels, and rows cost more.
            tasks = row_tasks = round_up(row_tasks, threads)
        else:
            tasks = math.lcm(row_tasks, threads)
    task_rows = round_up(-(-rows // row_tasks), layout.height)
    words = groups * (layout.group_words + 2) * (layout.width + task_rows)
    scratch = layout.height * (layout.width + groups * INPUT_GROUP) + words
    is_ragged = depth % (_SQUARE * layout.arithmetic.per_word) > 0
    options = {"scratch": scratch, "layout": layout, "is_ragged": is_ragged}
    return tasks, (rows, outputs, depth, row_tasks, task_rows), options


@Kernel
def _linear(
    task: KernelTask,
    out: Array,
    x: Array,
    norm_weight: Array | None,
    norm_bias: Array | None,
    norm_eps: Value,
    weight: Array,
    scales: Array | None,
    bias: Array | None,
    floor: Value,
    residual: Array | None,
    rows: Value,
    outputs: Value,
    depth: Value,
    row_tasks: Value,
    task_rows: Value,
    layout: Layout,
    is_ragged: bool,
) -> None:
    def finish_row(totals: Array, row: Value, indices: list[VectorIndex]) -> None:
        for vector, index in enumerate(indices):
            value = totals[VectorIndex(vector * VECTOR_WIDTH)]
            value = value * scales[index] if scales else value
            value = value + bias[index] if bias else value
            value = where(value < floor, floor, value)
            value = value + (residual + row * outputs)[index] if residual else value
            (out + row * outputs)[index] = value

    height, width = layout.height, layout.width
    first_row = task.number % row_tasks * task_rows
    stop_row = minimum(first_row + task_rows, rows)
    normalized = Matrix(task.scratch, round_up(depth, INPUT_GROUP))
    tiles = _Tiles(normalized(height), layout, depth, task_rows)
    for row in loop(first_row, stop_row, height):
        inputs, count = Matrix(x + row * depth, depth), minimum(stop_row - row, height)
        if norm_weight:
            for n in loop(0, count):
                normalize_row(normalized(n), inputs(n), depth, norm_weight, norm_bias, norm_eps)
            inputs = normalized
        tiles.prepare_inputs((row - first_row) // height, inputs, count)

    columns = share(outputs, width, task.number // row_tasks, task.count // row_tasks)
    for first in loop(*columns, width):
        tiles.pack_panel(Matrix(weight + first * depth, depth), outputs - first, is_ragged)
        starts = [first + offset for offset in range(0, width, VECTOR_WIDTH)]
        for row in loop(first_row, stop_row, height):
            for array in filter(None, (out, residual)):
                for below, start in product(range(height), starts):
                    (array + (row + below) * outputs + start).prefetch(level=2)
            totals = tiles.multiply((row - first_row) // height, weight + (first + width) * depth)
            for is_full in (True, False):  # Masks are slow, so only the last panel has them.
                with when((outputs - first >= width).equals(int(is_full))):
                    indices = [
                        VectorIndex(s) if is_full else VectorIndex.bounded(s, outputs)
                        for s in starts
                    ]
                    for n in loop(0, minimum(stop_row - row, height)):
                        finish_row(totals(n), row + n, indices)


class _Tiles:
    """A task's rows of x and its present panel, as words in its scratch memory."""

    def __init__(self, scratch: Array, layout: Layout, depth: Value, rows: Value) -> None:
        self._layout, self._depth, arithmetic = layout, depth, layout.arithmetic
        self._groups = groups = (depth + (INPUT_GROUP - 1)) // INPUT_GROUP
        self._words = round_up(depth, _SQUARE * arithmetic.per_word) // arithmetic.per_word
        self._totals = Matrix(scratch, layout.width)
        words = Array(self._totals(layout.height).pointer, arithmetic.dtype)
        self._notes = Matrix(words, layout.width)  # [groups, width]
        self._panel = Matrix(self._notes(groups), layout.width)  # [words, width]
        # These two have a row for each tile, group and row of the tile.
        self._inputs = Matrix(self._panel(groups * layout.group_words), layout.group_words)
        self._headers = Matrix(Array(self._inputs(rows * groups).pointer), 2)

    def prepare_inputs(self, tile: Value, x: Matrix, rows: Value) -> None:
        """Turn a tile's rows of x into words. The last of the `rows` fills it."""
        height = self._layout.height
        for row in loop(0, height):
            for group in loop(0, self._groups):
                place = (tile * self._groups + group) * height + row
                numbers = x(minimum(row, rows - 1)) + group * INPUT_GROUP
                count = minimum(self._depth - group * INPUT_GROUP, INPUT_GROUP)
                words, header = self._inputs(place), self._headers(place)
                self._layout.arithmetic.input_words(words, header, numbers, count)

    def pack_panel(self, weight: Matrix, rows: Value, is_ragged: bool) -> None:
        """Transpose the weight's first rows into the panel. The last of all `rows` fills it."""
        arithmetic, width = self._layout.arithmetic, self._layout.width
        size = _SQUARE * arithmetic.per_word
        for first in loop(0, width, VECTOR_WIDTH):
            sources = [weight(minimum(first + n, rows - 1)) for n in range(VECTOR_WIDTH)]
            for word in loop(0, self._words, _SQUARE):
                start = word * arithmetic.per_word
                index = VectorIndex(start, width=size)
                if is_ragged:
                    index = VectorIndex.bounded(start, self._depth, size)
                pieces = [arithmetic.weight_words(source[index]) for source in sources]
                squares = list(map(concatenate, pieces[:_SQUARE], pieces[_SQUARE:]))
                for n, vector in enumerate(transpose_8x8(squares)):
                    self._panel(word + n)[VectorIndex(first)] = vector
            for group in loop(0, self._groups):
                words = self._panel(group * self._layout.group_words) + first
                note = self._notes(group) + first
                arithmetic.note_weights(note, words, width, self._words_in(group))

    def multiply(self, tile: Value, upcoming: Array) -> Matrix:
        """Return a tile of the product. The first few tiles prefetch the `upcoming` panel."""
        layout, arithmetic = self._layout, self._layout.arithmetic
        cells = list(product(range(layout.height), range(0, layout.width, VECTOR_WIDTH)))
        for row, column in cells:
            self._totals(row)[VectorIndex(column)] = 0.0
        last_part = layout.width // _ROWS_AHEAD - 1
        upcoming += minimum(tile, last_part) * _ROWS_AHEAD * self._depth
        for group in loop(0, self._groups):
            place, notes = (tile * self._groups + group) * layout.height, self._notes(group)
            headers = [self._headers(place + row) for row in range(layout.height)]
            sums = {(r, c): Variable(arithmetic.start(headers[r], notes + c)) for r, c in cells}
            self._add_products(sums, self._inputs(place), group, upcoming)
            for (row, column), total in sums.items():
                totals, index = self._totals(row), VectorIndex(column)
                totals[index] = arithmetic.add_group(totals[index], total.value, headers[row])
        return self._totals

    def _add_products(
        self, sums: dict[tuple[int, int], Variable], inputs: Array, group: Value, upcoming: Array
    ) -> None:
        """Add one group's products to the sums of each row and vector of a tile."""
        layout, arithmetic = self._layout, self._layout.arithmetic
        height, width, words = layout.height, layout.width, layout.group_words
        for first in loop(0, self._words_in(group), arithmetic.unroll):
            for line in range(0, arithmetic.unroll * height, VECTOR_WIDTH):
                (inputs + height * words + height * first + line).prefetch()
            x, panel = inputs + first, self._panel(group * words + first)
            ahead = upcoming + (group * words + first) * (_ROWS_AHEAD * arithmetic.per_word)
            for line in range(0, arithmetic.unroll * _ROWS_AHEAD, VECTOR_WIDTH):
                (ahead + line * arithmetic.per_word).prefetch(level=2)
            for n in range(arithmetic.unroll):
                weights = {
                    c: panel[VectorIndex(n * width + c)] for c in range(0, width, VECTOR_WIDTH)
                }
                for row in range(height):
                    factor = x[row * words + n].broadcast(VECTOR_WIDTH)
                    for column, vector in weights.items():
                        total = sums[row, column]
                        total.value = arithmetic.multiply_add(total.value, factor, vector)

    def _words_in(self, group: Value) -> Value:
        return minimum(self._words - group * self._layout.group_words, self._layout.group_words)
