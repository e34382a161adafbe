"""The kernels of one decoding step: attention for a single query, and the best next tokens."""

import math

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, unrolled_vectors, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import (
    any_true,
    exp,
    fma,
    log,
    minimum,
    reduce_vector,
    row_max,
    tanh,
)
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when, where

_KEYS_AHEAD = 4  # Keys are prefetched, since the processor cannot guess their rows.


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
    tasks, scratch = task_count(count * max_length * dim, groups), heads * max_length
    constants = {"head_dim": head_dim, "heads_per_key": heads // key_heads}
    factors = float(scale), float(soft_cap) or None
    _cached_attention(tasks, *tensors, *sizes, *factors, scratch=scratch, **constants)
    return output


def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis, in float32. The logits may be overwritten."""
    logits, vocab = logits.contiguous(), logits.shape[-1]
    output = logits
    if logits.dtype != torch.float32:
        output = torch.empty_like(logits, dtype=torch.float32)
    rows = logits.numel() // vocab
    _log_softmax(task_count(logits.numel(), rows), logits, output, rows, vocab)
    return output


def top_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `operators.top_candidates` in one pass. A score of -inf gets the index 0."""
    sentences, beam, vocab = log_probs.shape
    best = torch.full((sentences, count), -math.inf, dtype=torch.float32)
    indices = torch.zeros(sentences, count, dtype=torch.long)
    inputs = log_probs.contiguous(), scores.float().contiguous()
    tasks = task_count(log_probs.numel(), sentences)
    _top_candidates(tasks, best, indices, *inputs, sentences, beam, vocab, count)
    return best, indices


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

    key_dim, scores = key_heads * head_dim, task.scratch
    first_group, last_group = task.range_of(groups)
    for number in loop(first_group * group_size, last_group * group_size):
        visible, length = rows + number // group_size * max_length, lengths[number // group_size]
        for column in loop(0, length):  # A key's heads lie together in memory.
            upcoming = cache + 2 * key_dim * visible[minimum(column + _KEYS_AHEAD, length - 1)]
            for key_head in loop(0, key_heads):
                key = cache + 2 * key_dim * visible[column] + key_head * head_dim
                for offset in range(0, head_dim, VECTOR_WIDTH):
                    (upcoming + key_head * head_dim + offset).prefetch()
                for head in heads_of(key_head):
                    query_head = query + number * query_stride + head * head_dim
                    dot = Variable(0.0, VECTOR_WIDTH)
                    for index in unrolled_vectors(head_dim):
                        dot.value = fma(query_head[index], key[index], dot.value)
                    added = bias[head * max_length + column] if bias else 0.0
                    product, factor = reduce_vector(dot.value), scale
                    if soft_cap is not None:
                        product, factor = tanh(product * (scale / soft_cap)), soft_cap
                    scores[head * max_length + column] = fma(product, factor, added)
        for key_head in loop(0, key_heads):
            values = cache + key_dim + key_head * head_dim
            for head in heads_of(key_head):
                weights, exp_sums = scores + head * max_length, Variable(0.0, VECTOR_WIDTH)
                largest = row_max(weights, length)
                for index in vector_loop(length):
                    weights[index] = exps = index.fill_masked(exp(weights[index] - largest), 0.0)
                    exp_sums.value += exps
                inverse = 1 / reduce_vector(exp_sums.value)
                sums = [(i, Variable(0.0, VECTOR_WIDTH)) for i in unrolled_vectors(head_dim)]
                for column in loop(0, length):
                    value = values + 2 * key_dim * visible[column]
                    for index, total in sums:
                        total.value = fma(weights[column], value[index], total.value)
                output_head = output + number * heads_per_key * key_dim + head * head_dim
                for index, total in sums:
                    output_head[index] = total.value * inverse


@Kernel
def _log_softmax(task: KernelTask, logits: Array, output: Array, rows: Value, vocab: Value) -> None:
    for row in loop(*task.range_of(rows)):
        row_logits, exp_sums = logits + row * vocab, Variable(0.0, VECTOR_WIDTH)
        largest = row_max(row_logits, vocab)
        for index in vector_loop(vocab):
            exp_sums.value += index.fill_masked(exp(row_logits[index] - largest), 0.0)
        log_sum = log(reduce_vector(exp_sums.value))
        for index in vector_loop(vocab):
            (output + row * vocab)[index] = row_logits[index] - largest - log_sum


@Kernel
def _top_candidates(
    task: KernelTask,
    best: Array,
    indices: Array,
    log_probs: Array,
    scores: Array,
    sentences: Value,
    beam: Value,
    vocab: Value,
    count: Value,
) -> None:
    for sentence in loop(*task.range_of(sentences)):
        ranked, ranked_indices = best + sentence * count, indices + sentence * count
        for hypothesis in loop(0, beam):
            row = log_probs + (sentence * beam + hypothesis) * vocab
            score = scores[sentence * beam + hypothesis]
            for index in vector_loop(vocab):
                is_beaten = ranked[count - 1] >= row[index] + score  # Never true of NaN.
                with when(any_true(is_beaten ^ 1)):
                    for token in loop(index.start, minimum(vocab, index.start + VECTOR_WIDTH)):
                        flat_index = hypothesis * vocab + token
                        _insert_sorted(
                            ranked, ranked_indices, count, row[token] + score, flat_index
                        )


def _outranks(new: Value, old: Value) -> Value:
    """Compare as `torch.topk` does, for which NaN is above every number."""
    return ((old >= new) ^ 1) & old.equals(old)


def _insert_sorted(values: Array, indices: Array, count: Value, value: Value, index: Value) -> None:
    """Insert a value and its index into descending lists of `count`, whose last drops out."""
    with when(_outranks(value, values[count - 1])):
        carried, carried_index, is_shifting = Variable(value), Variable(index), Variable(count < 0)
        for rank in loop(0, count):
            old, old_index = values[rank], indices[rank]
            is_shifting.value = where(is_shifting.value, is_shifting.value, _outranks(value, old))
            with when(is_shifting.value):
                values[rank], indices[rank] = carried.value, carried_index.value
                carried.value, carried_index.value = old, old_index
