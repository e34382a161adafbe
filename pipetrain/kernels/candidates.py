"""From a step's logits to log-probabilities, and to each sentence's best next tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, VectorIndex, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import (
    any_true,
    exp,
    log,
    maximum,
    minimum,
    reduce_vector,
    true_places,
)
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when

_BLOCK = 8 * VECTOR_WIDTH  # So many logits are passed over at once if their maxima are too low.


def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis, in float32. The logits may be overwritten."""
    logits, vocab = logits.contiguous(), logits.shape[-1]
    output = logits
    if logits.dtype != torch.float32:
        output = torch.empty_like(logits, dtype=torch.float32)
    rows = logits.numel() // vocab
    _log_softmax(
        task_count(logits.numel(), rows), logits, output, rows, vocab, scratch=_maxima_size(vocab)
    )
    return output


def top_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `operators.top_candidates` in one pass. A score of -inf gets the index 0."""
    sentences, beam, vocab = log_probs.shape
    best, indices = _empty_ranking(sentences, count)
    inputs = log_probs.contiguous(), scores.float().contiguous()
    tasks = task_count(log_probs.numel(), sentences)
    _top_candidates(tasks, best, indices, *inputs, sentences, beam, vocab, count)
    return best, indices


def top_continuations(
    logits: Tensor, scores: Tensor, banned: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Compute `operators.top_continuations`, with the bits that the two kernels above give."""
    sentences, beam, vocab = logits.shape
    best, indices = _empty_ranking(sentences, count)
    inputs = logits.contiguous(), scores.float().contiguous(), banned
    sizes = sentences, beam, vocab, banned.numel(), count
    tasks = task_count(logits.numel(), sentences)
    _top_continuations(tasks, best, indices, *inputs, *sizes, scratch=_maxima_size(vocab))
    return best, indices


def _empty_ranking(sentences: int, count: int) -> tuple[Tensor, Tensor]:
    best = torch.empty(sentences, count, dtype=torch.float32)
    return best, torch.empty(sentences, count, dtype=torch.long)


def _maxima_size(vocab: int) -> int:
    return -(-vocab // _BLOCK) * VECTOR_WIDTH


@Kernel
def _log_softmax(task: KernelTask, logits: Array, output: Array, rows: Value, vocab: Value) -> None:
    for row in loop(*task.range_of(rows)):
        row_logits = logits + row * vocab
        to_log_probs = _normalizer(row_logits, vocab, task.scratch)
        for index in vector_loop(vocab):
            (output + row * vocab)[index] = to_log_probs(row_logits[index])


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
        ranking = _Ranking(best + sentence * count, indices + sentence * count, count)
        for hypothesis in loop(0, beam):
            number = sentence * beam + hypothesis
            row, score = log_probs + number * vocab, scores[number]
            for index in vector_loop(vocab):
                sums = index.fill_masked(row[index] + score, -math.inf)
                ranking.offer(sums, hypothesis * vocab + index.start)


@Kernel
def _top_continuations(
    task: KernelTask,
    best: Array,
    indices: Array,
    logits: Array,
    scores: Array,
    banned: Array,
    sentences: Value,
    beam: Value,
    vocab: Value,
    bans: Value,
    count: Value,
) -> None:
    for sentence in loop(*task.range_of(sentences)):
        ranking = _Ranking(best + sentence * count, indices + sentence * count, count)
        for hypothesis in loop(0, beam):
            number, maxima = sentence * beam + hypothesis, task.scratch
            row, score = logits + number * vocab, scores[number]
            to_log_probs = _normalizer(row, vocab, maxima)
            for ban in loop(0, bans):
                token = banned[ban]
                with when((token >= 0) & (token < vocab)):
                    row[token] = -math.inf
            for start in loop(0, vocab, _BLOCK):
                bounds = to_log_probs(maxima[_maxima_of(start)]) + score
                with when(any_true(ranking.admits(bounds))):
                    for index in vector_loop(minimum(vocab - start, _BLOCK)):
                        sums = to_log_probs((row + start)[index]) + score
                        first = hypothesis * vocab + start + index.start
                        ranking.offer(index.fill_masked(sums, -math.inf), first)


def _maxima_of(start: Value) -> VectorIndex:
    """Return the place of the vector of maxima of the block that begins here."""
    return VectorIndex(start // _BLOCK * VECTOR_WIDTH)


def _normalizer(row: Array, vocab: Value, maxima: Array) -> Callable[[Value], Value]:
    """Return the function from this row's logits to log-probabilities, and fill in `maxima`."""
    overall, exp_sums = Variable(-math.inf, VECTOR_WIDTH), Variable(0.0, VECTOR_WIDTH)
    for start in loop(0, vocab, _BLOCK):
        highest = Variable(-math.inf, VECTOR_WIDTH)
        for index in vector_loop(minimum(vocab - start, _BLOCK)):
            highest.value = maximum(
                index.fill_masked((row + start)[index], -math.inf), highest.value
            )
        maxima[_maxima_of(start)] = highest.value
        overall.value = maximum(highest.value, overall.value)
    largest = reduce_vector(overall.value, maximum)
    for index in vector_loop(vocab):
        (row + vocab + index.start).prefetch(level=2)
        exp_sums.value += index.fill_masked(exp(row[index] - largest), 0.0)
    log_sum = log(reduce_vector(exp_sums.value))
    return lambda logits: logits - largest - log_sum


class _Ranking:
    """The `count` highest values so far, in descending order, and their indices."""

    def __init__(self, values: Array, indices: Array, count: Value) -> None:
        self._values, self._indices, self._count = values, indices, count
        for rank in loop(0, count):
            values[rank], indices[rank] = -math.inf, 0

    def admits(self, values: Value) -> Value:
        """Return which values are above the last, or NaN."""
        return (self._values[self._count - 1] >= values) ^ 1

    def offer(self, values: Value, first_index: Value) -> None:
        """Insert those of a vector's values that are high enough."""
        is_admitted = self.admits(values)
        with when(any_true(is_admitted)):
            for place in true_places(is_admitted):
                self._insert(values.element(place), first_index + place)

    def _insert(self, value: Value, index: Value) -> None:
        """Move the values that this one outranks down, so that the last drops out."""
        values, indices = self._values, self._indices
        with when(_outranks(value, values[self._count - 1])):
            rank = Variable(self._count - 1)
            for _ in loop(1, self._count):
                here = rank.value
                with when(_outranks(value, values[here - 1])):
                    values[here], indices[here] = values[here - 1], indices[here - 1]
                    rank.value = here - 1
            values[rank.value], indices[rank.value] = value, index


def _outranks(new: Value, old: Value) -> Value:
    """Compare as `torch.topk` does, for which NaN is above every number."""
    return ((old >= new) ^ 1) & old.equals(old)
