"""Attention on packed sentences of any length, in memory that grows only with the length.

A task takes one key head of one sentence, and works through its queries a block at a time. Scores
are held transposed, as [keys, queries], so that the softmax needs no reduction within a vector.
The backward pass computes them again, and nothing but the inputs is kept for it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, Matrix, VectorIndex, unrolled_vectors, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.dropout import dropout_factors
from pipetrain.kernels.functions import exp, fma, maximum, minimum, round_up, tanh, transpose_8x8
from pipetrain.kernels.language import (
    VECTOR_WIDTH,
    Number,
    Value,
    Variable,
    int32,
    loop,
    when,
    where,
)

_QUERY_BLOCK = 3 * VECTOR_WIDTH
_TILE = 4  # Rows of a product that are summed at once.


class Layout(NamedTuple):
    """Where the sentences lie, and how their scores are computed.

    On the host the fields are tensors and numbers. In a kernel they are Arrays and Values.
    """

    query_starts: Any
    query_lengths: Any
    max_queries: Any
    key_starts: Any
    key_lengths: Any
    max_keys: Any
    masked_keys: Any
    sentences: Any
    heads: Any
    key_heads: Any
    scale: Any
    causal: Any
    dropout_seed: Any
    dropout_threshold: Any
    window: Any
    soft_cap: Any


def forward(qkv: Sequence[Tensor], bias: Tensor | None, layout: Layout, head_dim: int) -> Tensor:
    """Return the output of `operators.attention`."""
    output = qkv[0].new_empty(qkv[0].shape[0], layout.heads * head_dim)
    _launch(_forward, [output], qkv, bias, layout, head_dim)
    return output


def backward(
    grad_output: Tensor,
    qkv: Sequence[Tensor],
    bias: Tensor | None,
    layout: Layout,
    head_dim: int,
    needs_grad_bias: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """Return the gradients of the tensors in `qkv` and, if it is needed, that of the bias."""
    grad_qkv, grad_bias = [x.new_empty(x.shape) for x in qkv], None
    if needs_grad_bias:  # Each task has a copy of its own, with room for a vector's overhang.
        tasks = _task_count(qkv[0], layout, head_dim)
        shape = tasks, layout.heads, _bias_length(layout) + VECTOR_WIDTH
        grad_bias = torch.zeros(shape, dtype=torch.float32)
    tensors = [grad_output.contiguous(), grad_bias, *grad_qkv]
    _launch(_backward, tensors, qkv, bias, layout, head_dim)
    return grad_qkv, None if grad_bias is None else grad_bias.sum(0)[:, :-VECTOR_WIDTH]


def _launch(
    kernel: Kernel,
    tensors: Sequence[Tensor | None],
    qkv: Sequence[Tensor],
    bias: Tensor | None,
    layout: Layout,
    head_dim: int,
) -> None:
    """Call a kernel with its own `tensors`, and then with the arguments of `_Inputs`."""
    assert sum([x.shape[1] for x in qkv]) == (layout.heads + 2 * layout.key_heads) * head_dim
    if bias is not None:
        assert bias.shape == (layout.heads, _bias_length(layout))
        bias = bias.contiguous()
    # The backward pass takes the most: four matrices for all keys and a block, and four of scores.
    scratch = (layout.max_keys + _QUERY_BLOCK) * (4 * round_up(head_dim) + 4 * _QUERY_BLOCK)
    arguments = *tensors, *[x.contiguous() for x in qkv], bias, *layout
    tasks = _task_count(qkv[0], layout, head_dim)
    kernel(tasks, *arguments, scratch=scratch, dim=head_dim, tensors=len(qkv))


def _task_count(query: Tensor, layout: Layout, head_dim: int) -> int:
    work = query.shape[0] * layout.heads * head_dim * max(4, layout.max_keys // 8)
    return task_count(work, layout.sentences * layout.key_heads)


def _bias_length(layout: Layout) -> Any:
    return layout.max_queries + layout.max_keys - 1


class _Scratch:
    """Hands out a thread's scratch memory as matrices."""

    def __init__(self, memory: Array) -> None:
        self._free = memory

    def matrix(self, rows: Number, columns: int) -> Matrix:
        matrix = Matrix(self._free, columns)
        self._free += rows * columns
        return matrix


class _Inputs:
    """The arguments that both kernels end with: the `tensors` of qkv, the bias and the layout."""

    def __init__(self, arguments: Sequence[Any], dim: int, tensors: int) -> None:
        self.dim, self.layout = dim, Layout(*arguments[tensors + 1 :])
        self.query, self.key, self.value = self.split(arguments[:tensors])
        self.bias: Array | None = arguments[tensors]

    def split(self, qkv: Sequence[Array]) -> tuple[Matrix, Matrix, Matrix]:
        """Find the queries, keys and values in one array, two or three."""
        query_dim, key_dim = self.layout.heads * self.dim, self.layout.key_heads * self.dim
        if len(qkv) == 3:
            return Matrix(qkv[0], query_dim), Matrix(qkv[1], key_dim), Matrix(qkv[2], key_dim)
        if len(qkv) == 2:
            query, key = Matrix(qkv[0], query_dim), Matrix(qkv[1], 2 * key_dim)
        else:
            query = Matrix(qkv[0], query_dim + 2 * key_dim)
            key = Matrix(qkv[0] + query_dim, query.stride)
        return query, key, Matrix(key.start + key_dim, key.stride)

    def heads(self, task: KernelTask) -> Iterator[tuple["_Head", _Scratch]]:
        """Loop over the task's heads, each with the scratch memory that it leaves free."""
        for number in loop(*task.range_of(self.layout.sentences * self.layout.key_heads)):
            scratch = _Scratch(task.scratch)
            yield _Head(self, number, scratch), scratch


class _Head:
    """One key head of one sentence, with its keys and values copied to scratch memory."""

    def __init__(self, inputs: _Inputs, number: Value, scratch: _Scratch) -> None:
        self.layout, self.bias, self.dim = inputs.layout, inputs.bias, inputs.dim
        layout, dim = self.layout, self.dim
        self.sentence, self.key_head = number // layout.key_heads, number % layout.key_heads
        self.first_key = layout.key_starts[self.sentence]
        self.key_count = layout.key_lengths[self.sentence]
        self.query_count = layout.query_lengths[self.sentence]
        self.keys, self.values = (scratch.matrix(layout.max_keys, round_up(dim)) for _ in range(2))
        _copy_rows(self.keys, self.part_of(inputs.key), self.key_count, dim)
        _copy_rows(self.values, self.part_of(inputs.value), self.key_count, dim)

    def part_of(self, packed: Matrix) -> Matrix:
        """Return this head's rows and columns of a matrix that has a row for each key."""
        return Matrix(packed(self.first_key) + self.key_head * self.dim, packed.stride)

    def query_blocks(self) -> Iterator["_QueryBlock"]:
        """Loop over the blocks of queries of every head that shares these keys."""
        group = self.layout.heads // self.layout.key_heads
        for query_head in loop(self.key_head * group, (self.key_head + 1) * group):
            for position in loop(0, self.query_count, _QUERY_BLOCK):
                count = minimum(self.query_count - position, _QUERY_BLOCK)
                yield _QueryBlock(self, query_head, position, count)


class _QueryBlock:
    """`count` queries of one head, from `position` in their sentence on."""

    def __init__(self, head: _Head, query_head: Value, position: Value, count: Value) -> None:
        self._head, self._layout, self._query_head = head, head.layout, query_head
        self._position, self.count = position, count
        own_key = position + head.key_count - head.query_count
        self._last_seen = where(head.layout.causal > 0, own_key, head.key_count)
        """The first query sees no later key, and each further query one more."""
        window = head.layout.window
        self._first_key = 0 if window is None else maximum(own_key - window + 1, 0)
        self.key_count = minimum(self._last_seen + count, head.key_count) - self._first_key
        """The keys that any of these queries can see. Scores have a row for each."""

    def in_sight(self, of_keys: Matrix) -> Matrix:
        """Return the rows of a head's matrix from the first key that these queries can see."""
        return Matrix(of_keys(self._first_key), of_keys.stride)

    def part_of(self, packed: Matrix) -> Matrix:
        """Return this block's rows and columns of a matrix that has a row for each query."""
        first = self._layout.query_starts[self._head.sentence] + self._position
        return Matrix(packed(first) + self._query_head * self._head.dim, packed.stride)

    def vectors(self) -> Iterator[VectorIndex]:
        """Loop over the block's queries in vectors. The last query fills the last vector up."""
        return map(VectorIndex, loop(0, self.count, VECTOR_WIDTH))

    def strips(self) -> Iterator[list[VectorIndex]]:
        """Loop over the same vectors, all at once if one tile can take them."""
        if _tile_vectors() * VECTOR_WIDTH < _QUERY_BLOCK:
            yield from ([index] for index in self.vectors())
            return
        for width in range(VECTOR_WIDTH, _QUERY_BLOCK + 1, VECTOR_WIDTH):
            with when(round_up(self.count).equals(width)):
                yield unrolled_vectors(width)

    def dot_products(self, out: Matrix, keys: Matrix, queries: Matrix, transposed: Matrix) -> None:
        """Compute `out = keys @ queries.T`, with `transposed` as room for `queries.T`."""
        for first in loop(0, round_up(self.count), 8):
            eight_rows = [queries(minimum(first + row, self.count - 1)) for row in range(8)]
            for index in vector_loop(self._head.dim, 8):
                for offset, column in enumerate(transpose_8x8([row[index] for row in eight_rows])):
                    transposed(index.start + offset)[VectorIndex(first, width=8)] = column
        _matmul(out, self.key_count, self.strips(), self.in_sight(keys), transposed, self._head.dim)

    def exponentiate(
        self, scores: Matrix, queries: VectorIndex, drops: bool, slopes: Matrix | None = None
    ) -> Value:
        """Turn dot products into the softmax's numerators, and return 1 / its denominators.

        With a soft cap, `slopes` gets the derivatives of the scores by the dot products.
        """
        layout, head = self._layout, self._head
        last_visible = queries.offsets + int32(self._last_seen - self._first_key)
        largest, exp_sums = Variable(-math.inf, VECTOR_WIDTH), Variable(0.0, VECTOR_WIDTH)
        is_real = VectorIndex.bounded(queries.start, self.count)
        for key in loop(0, self.key_count):
            bias = self.bias_row(head.bias, key)[is_real] if head.bias else 0.0
            product, factor = scores(key)[queries], layout.scale
            if layout.soft_cap is not None:
                product, factor = tanh(product * (factor / layout.soft_cap)), layout.soft_cap
                if slopes is not None:
                    slopes(key)[queries] = (1 - product * product) * layout.scale
            score = fma(product, factor, bias)
            score = where(last_visible >= int32(key), score, -math.inf)
            if layout.window is not None:
                score = where(last_visible < int32(key + layout.window), score, -math.inf)
            if layout.masked_keys:
                is_masked = layout.masked_keys[head.first_key + self._first_key + key] > 0
                score = where(is_masked, -math.inf, score)
            scores(key)[queries], largest.value = score, maximum(score, largest.value)
        for key in loop(0, self.key_count):
            exps = exp(scores(key)[queries] - largest.value)
            exp_sums.value += exps
            scores(key)[queries] = self.drop(exps, key, queries) if drops else exps
        return 1 / exp_sums.value

    def bias_row(self, bias: Array, key: Value, padding: int = 0) -> Array:
        """Return the entries of the bias, or of its gradient, for one key and these queries."""
        of_head = bias + self._query_head * (_bias_length(self._layout) + padding)
        return of_head + (self._position - self._first_key - key + self._layout.max_keys - 1)

    def drop(self, weights: Value, key: Value, queries: VectorIndex) -> Value:
        """Apply dropout, by the offsets that the weights would have in [B, heads, T, S]."""
        layout = self._layout
        if layout.dropout_seed is None:
            return weights
        head = self._head.sentence * layout.heads + self._query_head
        rows = queries.offsets + int32(head * layout.max_queries + self._position)
        offsets = rows * int32(layout.max_keys) + int32(key + self._first_key)
        return weights * dropout_factors(offsets, layout.dropout_seed, layout.dropout_threshold)


@Kernel
def _forward(task: KernelTask, output: Array, *arguments: Any, dim: int, tensors: int) -> None:
    inputs = _Inputs(arguments, dim, tensors)
    for head, scratch in inputs.heads(task):
        weights = scratch.matrix(head.layout.max_keys, _QUERY_BLOCK)
        transposed = scratch.matrix(round_up(dim), _QUERY_BLOCK)
        inverses = scratch.matrix(1, _QUERY_BLOCK).start
        for block in head.query_blocks():
            block.dot_products(weights, head.keys, block.part_of(inputs.query), transposed)
            for queries in block.vectors():
                inverses[queries] = block.exponentiate(weights, queries, drops=True)
            out = block.part_of(Matrix(output, head.layout.heads * dim))
            operands = weights, block.in_sight(head.values), block.key_count
            _matmul(
                out,
                block.count,
                _strips(dim),
                *operands,
                transpose_left=True,
                row_scales=inverses,
            )


@Kernel
def _backward(
    task: KernelTask,
    grad_output: Array,
    grad_bias: Array | None,
    *arguments: Any,
    dim: int,
    tensors: int,
) -> None:
    inputs = _Inputs(arguments[tensors:], dim, tensors)
    grad_query, grad_key, grad_value = inputs.split(arguments[:tensors])
    for head, scratch in inputs.heads(task):
        layout, padded_dim = head.layout, round_up(dim)
        grad_keys, grad_values = (scratch.matrix(layout.max_keys, padded_dim) for _ in range(2))
        query, grad_out = (scratch.matrix(_QUERY_BLOCK, padded_dim) for _ in range(2))
        transposed = scratch.matrix(padded_dim, _QUERY_BLOCK)
        probs, grad_scores, dropped, slopes = (
            scratch.matrix(layout.max_keys, _QUERY_BLOCK) for _ in range(4)
        )
        if layout.dropout_seed is None:
            dropped = probs
        for offset in loop(0, head.key_count * padded_dim, VECTOR_WIDTH):
            grad_keys.start[VectorIndex(offset)] = grad_values.start[VectorIndex(offset)] = 0.0

        for block in head.query_blocks():
            count, key_count = block.count, block.key_count
            _copy_rows(query, block.part_of(inputs.query), count, dim)
            _copy_rows(grad_out, block.part_of(Matrix(grad_output, layout.heads * dim)), count, dim)
            block.dot_products(probs, head.keys, query, transposed)
            block.dot_products(grad_scores, head.values, grad_out, transposed)
            for queries in block.vectors():
                inverse = block.exponentiate(probs, queries, drops=False, slopes=slopes)
                expected = Variable(0.0, VECTOR_WIDTH)
                for key in loop(0, key_count):
                    probs(key)[queries] = prob = probs(key)[queries] * inverse
                    dropped(key)[queries] = kept = block.drop(prob, key, queries)
                    grad_scores(key)[queries] = weighted = grad_scores(key)[queries] * kept
                    expected.value += weighted
                is_real = VectorIndex.bounded(queries.start, count)
                for key in loop(0, key_count):
                    grad = grad_scores(key)[queries] - probs(key)[queries] * expected.value
                    slope = layout.scale if layout.soft_cap is None else slopes(key)[queries]
                    grad_scores(key)[queries] = grad * slope
                    if grad_bias:
                        size = layout.heads * (_bias_length(layout) + VECTOR_WIDTH)
                        row = block.bias_row(grad_bias + task.number * size, key, VECTOR_WIDTH)
                        row[queries] += is_real.fill_masked(grad, 0.0)
            products = (grad_values, dropped, grad_out), (grad_keys, grad_scores, query)
            for total, left, right in products:
                columns = _strips(padded_dim)
                _matmul(
                    block.in_sight(total), key_count, columns, left, right, count, accumulate=True
                )
            out, columns = block.part_of(grad_query), _strips(dim)
            keys = block.in_sight(head.keys)
            _matmul(out, count, columns, grad_scores, keys, key_count, transpose_left=True)

        for target, total in (grad_key, grad_keys), (grad_value, grad_values):
            rows = head.part_of(target)
            for key in loop(0, head.key_count):
                for index in vector_loop(dim):
                    rows(key)[index] = total(key)[VectorIndex(index.start)]


def _copy_rows(target: Matrix, source: Matrix, rows: Value, dim: int) -> None:
    """Copy rows to float32 scratch memory, padded with zeros to whole vectors."""
    for row in loop(0, rows):
        for index in vector_loop(dim):
            target(row)[VectorIndex(index.start)] = source(row)[index]


def _matmul(
    out: Matrix,
    rows: Value,
    columns: Iterator[list[VectorIndex]],
    left: Matrix,
    right: Matrix,
    depth: Number,
    *,
    transpose_left: bool = False,
    accumulate: bool = False,
    row_scales: Array | None = None,
) -> None:
    """Compute `out = left @ right`, or add it to `out`. The last row fills the last tile up."""
    for indices in columns:
        for first in loop(0, rows, _TILE):
            tile = [minimum(first + n, rows - 1) for n in range(_TILE)]
            sums = [
                [
                    Variable(out(row)[index] if accumulate else 0.0, VECTOR_WIDTH)
                    for index in indices
                ]
                for row in tile
            ]
            for inner in loop(0, depth):
                vectors = [right(inner)[VectorIndex(index.start)] for index in indices]
                for row, row_sums in zip(tile, sums, strict=True):
                    factor = left(inner)[row] if transpose_left else left(row)[inner]
                    for vector, total in zip(vectors, row_sums, strict=True):
                        total.value = fma(factor, vector, total.value)
            for row, row_sums in zip(tile, sums, strict=True):
                for index, total in zip(indices, row_sums, strict=True):
                    out(row)[index] = total.value * row_scales[row] if row_scales else total.value


def _strips(columns: int) -> Iterator[list[VectorIndex]]:
    """Loop over so many columns, in groups of the vectors that one tile takes."""
    width = _tile_vectors() * VECTOR_WIDTH
    whole = columns // width * width
    if whole:
        for start in loop(0, whole, width):
            yield [VectorIndex(start + offset) for offset in range(0, width, VECTOR_WIDTH)]
    if rest := unrolled_vectors(columns)[whole // VECTOR_WIDTH :]:
        yield rest


def _tile_vectors() -> int:
    """Return the width of a tile whose sums fill half of the processor's registers."""
    return 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1
