"""Attention on packed sentences, one head of one sentence at a time, within the cache."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, Span, across
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.dropout import factors
from pipetrain.kernels.language import LANES, Number, Value, Variable, loop
from pipetrain.kernels.maths import exp, larger, multiply_add, smaller, total, transposed

LONGEST = 128
"""Of a sentence, and of a head. Their matrices lie in scratch memory."""
_ROW = LONGEST + LANES  # The stride of those. A power of two would crowd few sets of the cache.
_TILE = 4  # Rows of a product that are summed at once.


class Side(NamedTuple):
    """The sentences of the queries, or of the keys."""

    tokens: Tensor
    """[N, parts * heads * d]. Queries are the first part, and keys and values the last two."""
    firsts: Tensor
    """[B * longest], in which each sentence's first token has the first of its places."""
    lengths: Tensor
    longest: int

    def arguments(self) -> tuple:
        return *self, self.tokens.shape[1]


def attend(
    queries: Side,
    keys: Side,
    heads: int,
    width: int,
    scale: float,
    causal: bool,
    bias: Tensor | None,
    dropout: tuple[int, int] | tuple[None, None],
    training: bool,
) -> tuple[Tensor, Callable[[Tensor, Tensor, Tensor, bool], Tensor | None]]:
    """The mixed values, and the way back. `bias` is [heads, T, S]; `dropout` a seed and threshold.

    The way back takes their gradient, and fills in those of both sides' tokens. If asked, it
    returns that of the bias, in parts that are yet to be summed.
    """
    assert max(queries.longest, keys.longest, width) <= LONGEST
    rows, sentences = len(queries.tokens), len(queries.lengths)
    mixed = queries.tokens.new_empty(rows, heads * width)
    weights = None
    if training:
        weights = torch.empty(rows, heads, -(-keys.longest // LANES) * LANES, dtype=torch.float32)
    parts = parts_for(4 * rows * heads * width, sentences)
    common = *queries.arguments(), *keys.arguments(), sentences, heads, float(scale), *dropout
    _forward(parts, mixed, weights, bias, *common, width=width, causal=causal)

    def back(gradient: Tensor, of_queries: Tensor, of_keys: Tensor, learned: bool) -> Tensor | None:
        gradient = gradient.to(of_queries.dtype)
        assert gradient.shape == (rows, heads * width)
        shape = parts, heads, queries.longest, keys.longest
        of_bias = torch.zeros(shape, dtype=torch.float32) if learned else None
        outputs = of_queries, of_keys, of_bias
        _backward(parts, gradient.contiguous(), weights, *outputs, *common, width=width)
        return of_bias

    return mixed, back


class _Rows(NamedTuple):
    """A matrix within a wider one."""

    start: Array
    stride: Number

    def __call__(self, row: Number) -> Array:
        return self.start + row * self.stride


class _Head:
    """Where one head of one sentence has its numbers."""

    def __init__(self, sentence: Value, head: Value, common: tuple, width: int) -> None:
        self._queries, firsts, lengths, self._longest, self._query_stride = common[:5]
        self.count, self._first = lengths[sentence], firsts[sentence * self._longest]
        self._keys, firsts, lengths, self._longest_key, self._key_stride = common[5:10]
        self.key_count, self._first_key = lengths[sentence], firsts[sentence * self._longest_key]
        self._heads, self.scale, self._seed, self._threshold = common[11:]
        self._sentence, self._head, self._width = sentence, head, width

    def queries(self, within: Array | None = None) -> _Rows:
        return self._of_queries(within or self._queries, self._query_stride, self._width)

    def outputs(self, within: Array) -> _Rows:
        return self._of_queries(within, self._heads * self._width, self._width)

    def weights(self, within: Array) -> _Rows:
        padded = (self._longest_key + (LANES - 1)) // LANES * LANES
        return self._of_queries(within, self._heads * padded, padded)

    def keys(self, within: Array | None = None, from_end: int = 2) -> _Rows:
        column = self._key_stride - (from_end * self._heads - self._head) * self._width
        start = (within or self._keys) + self._first_key * self._key_stride + column
        return _Rows(start, self._key_stride)

    def values(self, within: Array | None = None) -> _Rows:
        return self.keys(within, 1)

    def bias(self, within: Array, copy: Number = 0) -> _Rows:
        size = self._longest * self._longest_key
        return _Rows(within + (copy * self._heads + self._head) * size, self._longest_key)

    def dropped(self, weights: Value, row: Value, at: Span) -> Value:
        """By the places that they would have in a padded [B, heads, T, S]."""
        if self._seed is None:
            return weights
        row += (self._sentence * self._heads + self._head) * self._longest
        places = Span(row * self._longest_key + at.start).places
        return weights * factors(places, self._seed, self._threshold)

    def _of_queries(self, within: Array, stride: Value, width: Number) -> _Rows:
        return _Rows(within + self._first * stride + self._head * width, stride)


def _heads(part: Part, common: tuple, width: int) -> Iterator[_Head]:
    sentences, heads = common[10:12]
    for sentence in loop(*part.of(sentences)):
        for head in loop(0, heads):
            yield _Head(sentence, head, common, width)


@Kernel
def _forward(
    part: Part,
    mixed: Array,
    weights: Array | None,
    bias: Array | None,
    *common: object,
    width: int,
    causal: bool,
) -> None:
    for head in _heads(part, common, width):
        count, keys = head.count, head.key_count
        scores = _products(_copy(head.queries(), count, width), count, head.keys(), keys, width)
        for row in loop(0, count):
            own, highest, norm = scores(row), Variable(-math.inf, LANES), Variable(0.0, LANES)
            for start in loop(0, keys, LANES):
                seen = Span.within(start, row + 1 if causal else keys)
                added = head.bias(bias)(row)[seen] if bias else 0.0
                found = seen.only(multiply_add(own[Span(start)], head.scale, added), -math.inf)
                own[Span(start)], highest.value = found, larger(found, highest.value)
            top = total(highest.value, larger)
            for at in _padded(keys):
                own[at] = powers = exp(own[at] - top)
                norm.value += powers
            inverse = 1 / total(norm.value)
            for at in _padded(keys):
                shares = own[at] * inverse
                if weights:
                    head.weights(weights)(row)[at] = shares
                own[at] = head.dropped(shares, row, at)
        values = _copy(head.values(), keys, width)
        _multiply(head.outputs(mixed), count, across(width), scores, values, keys)


@Kernel
def _backward(
    part: Part,
    gradient: Array,
    weights: Array,
    of_queries: Array,
    of_keys: Array,
    of_bias: Array | None,
    *common: object,
    width: int,
) -> None:
    for head in _heads(part, common, width):
        count, keys, dropped = head.count, head.key_count, _square()
        given = _copy(head.outputs(gradient), count, width)
        slopes = _products(given, count, head.values(), keys, width)
        for row in loop(0, count):
            own, shares, sums = slopes(row), head.weights(weights)(row), Variable(0.0, LANES)
            for at in _padded(keys):
                own[at] = slope = head.dropped(own[at], row, at)
                dropped(row)[at] = head.dropped(shares[at], row, at)
                sums.value = multiply_add(slope, shares[at], sums.value)
            mean = total(sums.value)
            for at in _padded(keys):
                slope = (own[at] - mean) * shares[at]
                own[at] = slope * head.scale
                if of_bias:
                    head.bias(of_bias, part.number)(row)[Span.within(at.start, keys)] += slope
        _multiply(head.values(of_keys), keys, across(width), dropped, given, count, flipped=True)
        other = _copy(head.queries(), count, width, into=given)
        _multiply(head.keys(of_keys), keys, across(width), slopes, other, count, flipped=True)
        other = _copy(head.keys(), keys, width, into=given)
        _multiply(head.queries(of_queries), count, across(width), slopes, other, keys)


def _square() -> _Rows:
    return _Rows(Array.scratch(LONGEST * _ROW), _ROW)


def _padded(length: Value) -> Iterator[Span]:
    return map(Span, loop(0, length, LANES))


def _copy(source: _Rows, rows: Value, width: int, into: _Rows | None = None) -> _Rows:
    """In float32, and with zeros up to a whole vector."""
    copy = into or _square()
    for row in loop(0, rows):
        for at in across(width):
            copy(row)[Span(at.start)] = source(row)[at]
    return copy


def _products(left: _Rows, rows: Value, right: _Rows, columns: Value, width: int) -> _Rows:
    """Of each row on the left with each on the right. The last of those fills a vector up."""
    flipped, found = _square(), _square()
    for first in loop(0, (columns + (LANES - 1)) // LANES * LANES, 8):
        eight = [right(smaller(first + row, columns - 1)) for row in range(8)]
        for at in across(width, 8):
            for place, column in enumerate(transposed([row[at] for row in eight])):
                flipped(at.start + place)[Span(first, lanes=8)] = column
    _multiply(found, rows, _padded(columns), left, flipped, width)
    return found


def _multiply(
    out: _Rows,
    rows: Value,
    columns: Iterator[Span],
    left: _Rows,
    right: _Rows,
    depth: Number,
    flipped: bool = False,
) -> None:
    """`left @ right`, or `left.T @ right`. A last tile that is not full repeats its last row."""
    for at in columns:
        for first in loop(0, rows, _TILE):
            tile = [(smaller(first + n, rows - 1), Variable(0.0, LANES)) for n in range(_TILE)]
            for inner in loop(0, depth):
                vector = right(inner)[Span(at.start)]
                for row, sums in tile:
                    factor = left(inner)[row] if flipped else left(row)[inner]
                    sums.value = multiply_add(factor, vector, sums.value)
            for row, sums in tile:
                out(row)[at] = sums.value
