"""Attention in a step of decoding: one query for each hypothesis, to rows of a cache."""

import math
from functools import partial
from itertools import product

from torch import Tensor

from pipetrain.kernels.arrays import Array, Matrix, VectorIndex, unrolled_vectors
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import (
    exp,
    fma,
    maximum,
    minimum,
    reduce_vector,
    reduce_vectors,
    round_up,
    tanh,
)
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop

_KEYS_AT_ONCE = 4  # Their dot products are summed side by side.


def cached_attention(
    query: Tensor,
    cache: Tensor,
    rows: Tensor,
    lengths: Tensor,
    bias: Tensor | None,
    head_dim: int,
    scale: float,
    soft_cap: float = 0.0,
) -> Tensor:
    """Compute `operators.cached_attention`, reading the cache's rows where they lie."""
    (count, dim), (groups, max_length) = query.shape, rows.shape
    heads, key_heads = dim // head_dim, cache.shape[1] // (2 * head_dim)
    assert count % groups == 0 and (bias is None or bias.shape == (heads, max_length))
    output, stride = query.new_empty(count, dim), query.stride(0)
    assert query.stride(1) == 1  # Its rows may be those of a wider matrix.
    tensors = output, query[0], cache, rows, lengths, None if bias is None else bias.contiguous()
    sizes = stride, groups, count // groups, max_length, key_heads
    tasks, scratch = task_count(count * max_length * dim, groups), heads * round_up(max_length)
    constants = {"head_dim": head_dim, "heads_per_key": heads // key_heads}
    factors = float(scale), float(soft_cap) or None
    _cached_attention(tasks, *tensors, *sizes, *factors, scratch=scratch, **constants)
    return output


@Kernel
def _cached_attention(
    task: KernelTask,
    output: Array,
    query: Array,
    cache: Array,
    rows: Array,
    lengths: Array,
    bias: Array | None,
    query_stride: Value,
    groups: Value,
    group_size: Value,
    max_length: Value,
    key_heads: Value,
    scale: Value,
    soft_cap: Value | None,
    head_dim: int,
    heads_per_key: int,
) -> None:
    def heads_of(key_head: Value) -> list[Value]:
        return [key_head * heads_per_key + n for n in range(heads_per_key)]

    key_dim, scores = key_heads * head_dim, Matrix(task.scratch, round_up(max_length))
    table, vectors = Matrix(cache, 2 * key_dim), unrolled_vectors(head_dim)
    for group in loop(*task.range_of(groups)):
        visible, length = rows + group * max_length, lengths[group]
        upcoming = rows + minimum(group + 1, groups - 1) * max_length
        for member in loop(0, group_size):
            number = group * group_size + member
            for first in loop(0, length, _KEYS_AT_ONCE):  # A key's heads lie together in memory.
                columns = [minimum(first + n, length - 1) for n in range(_KEYS_AT_ONCE)]
                keys = [table(visible[column]) for column in columns]
                # The processor cannot guess the next group's rows, so each query fetches a share.
                next_rows = [table(upcoming[column]) for column in columns]
                for offset in loop(member * VECTOR_WIDTH, 2 * key_dim, group_size * VECTOR_WIDTH):
                    for row in next_rows:
                        (row + offset).prefetch(level=2)
                for key_head in loop(0, key_heads):
                    for head in heads_of(key_head):
                        query_head = query + number * query_stride + head * head_dim
                        dots = [Variable(0.0, VECTOR_WIDTH) for _ in keys]
                        for index, (dot, key) in product(vectors, zip(dots, keys, strict=True)):
                            numbers = (key + key_head * head_dim)[index]
                            dot.value = fma(query_head[index], numbers, dot.value)
                        sums = reduce_vectors([dot.value for dot in dots])
                        scores(head)[VectorIndex(first, width=_KEYS_AT_ONCE)] = sums
            for head in loop(0, key_heads * heads_per_key):
                head_bias = bias + head * max_length if bias else None
                _softmax(scores(head), length, head_bias, scale, soft_cap)
            for key_head in loop(0, key_heads):
                values = Matrix(cache + key_dim + key_head * head_dim, table.stride)
                for head in heads_of(key_head):
                    totals = [Variable(0.0, VECTOR_WIDTH) for _ in vectors]
                    for column in loop(0, length):
                        weight, value = scores(head)[column], values(visible[column])
                        for index, total in zip(vectors, totals, strict=True):
                            total.value = fma(weight, value[index], total.value)
                    output_head = output + number * heads_per_key * key_dim + head * head_dim
                    for index, total in zip(vectors, totals, strict=True):
                        output_head[index] = total.value


def _softmax(
    scores: Array, length: Value, bias: Array | None, scale: Value, soft_cap: Value | None
) -> None:
    """Turn a head's dot products into its weights. `scores` has room for whole vectors."""
    starts = partial(loop, 0, length, VECTOR_WIDTH)
    maxima, exp_sums = Variable(-math.inf, VECTOR_WIDTH), Variable(0.0, VECTOR_WIDTH)
    for start in starts():
        index = VectorIndex.bounded(start, length)
        dots, factor = index.fill_masked(scores[VectorIndex(start)], 0.0), scale
        if soft_cap is not None:
            dots, factor = tanh(dots * (scale / soft_cap)), soft_cap
        logits = index.fill_masked(fma(dots, factor, bias[index] if bias else 0.0), -math.inf)
        scores[VectorIndex(start)], maxima.value = logits, maximum(logits, maxima.value)
    largest = reduce_vector(maxima.value, maximum)
    for start in starts():
        scores[VectorIndex(start)] = exps = exp(scores[VectorIndex(start)] - largest)
        exp_sums.value += exps
    inverse = 1 / reduce_vector(exp_sums.value)
    for start in starts():
        scores[VectorIndex(start)] *= inverse
