"""A linear layer for decoding, in floats or in integers, with its bias, ReLU and residual.

The weight is read once, a panel of rows at a time. A panel is transposed in the cache, and the next
is fetched while tiles of x are multiplied by it. Each result is summed in one fixed order, so a row
of x gets the same bits in any batch.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from pipetrain.kernels.arithmetic import FLOATS, Floats, has_wide_registers, integer_arithmetics
from pipetrain.kernels.arrays import Array, Matrix, VectorIndex
from pipetrain.kernels.compiler import Kernel, KernelTask
from pipetrain.kernels.functions import concatenate, minimum, round_up, transpose_8x8
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when, where
from pipetrain.kernels.matmul import share
from pipetrain.runtime.quantized import INPUT_GROUP, QuantizedMatrix, Weight

_MOST_INPUT_WORDS, _ENOUGH_ROWS = 1 << 17, 256  # A task's rows of x should stay in the L2 cache.
_MIN_SHARED_WORK = 1 << 18  # Fewer multiplications are not worth waking a thread for.
_SQUARE = 8  # The words of a row that are transposed at once.
_SHORT_TILE, _TALL_TILE = 2, 6
_UNROLL = 4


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
    """Return the layout for a weight of this type. A tall tile fills most of the registers."""
    arithmetic = integer_arithmetics()[0] if dtype == torch.int8 else FLOATS
    return Layout(
        arithmetic, _SHORT_TILE if has_few_rows else _TALL_TILE, 4 if has_wide_registers() else 1
    )


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype = torch.float32,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `residual + relu(x @ weight.T + bias)` in `dtype`. The weight is float32 or int8."""
    rows, (outputs, depth), scales = x.shape[0], weight.shape, None
    assert x.shape == (rows, depth) and (bias is None or bias.shape == (outputs,))
    assert residual is None or residual.shape == (rows, outputs)
    if isinstance(weight, QuantizedMatrix):
        scales, weight = weight.scales, weight.codes
    out, layout = (
        torch.empty(rows, outputs, dtype=dtype),
        layout_for(weight.dtype, rows <= _SHORT_TILE),
    )
    groups, group_words, width = -(-depth // INPUT_GROUP), layout.group_words, layout.width
    row_tasks = -(-rows // max(_ENOUGH_ROWS, _MOST_INPUT_WORDS // (groups * group_words))) or 1
    tasks, threads = row_tasks, torch.get_num_threads()
    if threads > 1 and rows * outputs * depth >= _MIN_SHARED_WORK:
        if 3 * rows > outputs:  # Each task prepares its rows and its panels, and rows cost more.
            tasks = row_tasks = round_up(row_tasks, threads)
        else:
            tasks = math.lcm(row_tasks, threads)
    task_rows = round_up(-(-rows // row_tasks), layout.height)
    _linear(
        *(tasks, out, x, weight, scales, bias, residual, 0.0 if relu else -math.inf),
        *(rows, outputs, depth, row_tasks, task_rows),
        scratch=layout.height * width + groups * (group_words + 2) * (width + task_rows),
        layout=layout,
        is_ragged=depth % (_SQUARE * layout.arithmetic.per_word) > 0,
    )
    return out


@Kernel
def _linear(
    task: KernelTask,
    out: Array,
    x: Array,
    weight: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    floor: Value,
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
    own_rows = minimum(rows - first_row, task_rows)
    tiles = _Tiles(task.scratch, layout, depth, task_rows)
    tiles.prepare_inputs(Matrix(x + first_row * depth, depth), own_rows)
    columns = share(outputs, width, task.number // row_tasks, task.count // row_tasks)
    for first in loop(*columns, width):
        tiles.pack_panel(Matrix(weight + first * depth, depth), outputs - first, is_ragged)
        starts = [first + offset for offset in range(0, width, VECTOR_WIDTH)]
        for tile in loop(0, (own_rows + (height - 1)) // height):
            totals = tiles.multiply(tile, upcoming=weight + (first + width) * depth)
            for is_full in (True, False):  # Masks are slow, so only the last panel has them.
                with when((outputs - first >= width).equals(int(is_full))):
                    indices = [
                        VectorIndex(s) if is_full else VectorIndex.bounded(s, outputs)
                        for s in starts
                    ]
                    for n in loop(0, minimum(own_rows - tile * height, height)):
                        finish_row(totals(n), first_row + tile * height + n, indices)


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

    def prepare_inputs(self, x: Matrix, rows: Value) -> None:
        """Turn the rows into words. The last row fills its tile."""
        height = self._layout.height
        for row in loop(0, round_up(rows, height)):
            for group in loop(0, self._groups):
                place = (row // height * self._groups + group) * height + row % height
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
        layout, arithmetic, totals = self._layout, self._layout.arithmetic, self._totals
        offsets = range(0, layout.width, VECTOR_WIDTH)
        cells = list(product(range(layout.height), offsets))
        for row, offset in cells:
            totals(row)[VectorIndex(offset)] = 0.0
        per_step = VECTOR_WIDTH * arithmetic.per_word
        upcoming += minimum(tile, layout.vectors - 1) * VECTOR_WIDTH * self._depth
        for group in loop(0, self._groups):
            place, first_word = (
                (tile * self._groups + group) * layout.height,
                group * layout.group_words,
            )
            headers = [self._headers(place + row) for row in range(layout.height)]
            sums = {
                (row, offset): Variable(arithmetic.start(headers[row], self._notes(group) + offset))
                for row, offset in cells
            }
            for word in loop(0, self._words_in(group), _UNROLL):
                inputs, panel = self._inputs(place) + word, self._panel(first_word + word)
                ahead = upcoming + (first_word + word) * per_step
                for n in range(_UNROLL):
                    (ahead + n * per_step).prefetch(level=2)
                    weights = {o: panel[VectorIndex(n * layout.width + o)] for o in offsets}
                    for row in range(layout.height):
                        factor = inputs[row * layout.group_words + n].broadcast(VECTOR_WIDTH)
                        for offset, vector in weights.items():
                            total = sums[row, offset]
                            total.value = arithmetic.multiply_add(total.value, factor, vector)
            for (row, offset), total in sums.items():
                index = VectorIndex(offset)
                totals(row)[index] = arithmetic.add_group(
                    totals(row)[index], total.value, headers[row]
                )
        return totals

    def _words_in(self, group: Value) -> Value:
        return minimum(self._words - group * self._layout.group_words, self._layout.group_words)
