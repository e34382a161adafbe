"""What one step of decoding needs: attention for a single query, and the best next tokens."""

import math

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, across, unrolled
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import LANES, Value, Variable, loop, when, where
from pipetrain.kernels.maths import anywhere, exp, highest, log, multiply_add, smaller, total


def attend_to_rows(
    queries: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor | None,
    bias: Tensor | None,
    heads: int,
    scale: float,
) -> Tensor:
    """The mixed values. Each row of `table` is a key and a value, and `queries` may be wider.

    `rows` is [groups, T], and says which of those an equal group of queries sees. With `lengths`,
    a group sees only so many. `bias` is [heads, T].
    """
    (count, stride), (groups, longest), inner = queries.shape, rows.shape, table.shape[1] // 2
    assert count % groups == 0 and (bias is None or bias.numel() == heads * longest)
    mixed, parts = queries.new_empty(count, inner), parts_for(count * longest * inner, groups)
    scores = torch.empty(parts, heads, longest, dtype=torch.float32)
    tensors = mixed, scores, queries, table, rows, lengths, bias
    numbers = groups, count // groups, longest, stride, heads, float(scale)
    _attend(parts, *tensors, *numbers, width=inner // heads)
    return mixed


def log_softmax(logits: Tensor) -> Tensor:
    """Along the last axis, in float32. It may overwrite the logits."""
    logits, vocab = logits.contiguous(), logits.shape[-1]
    out = logits if logits.dtype == torch.float32 else torch.empty_like(logits, dtype=torch.float32)
    rows = logits.numel() // vocab
    _log_softmax(parts_for(logits.numel(), rows), logits, out, rows, vocab)
    return out


def best_sums(values: Tensor, added: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`(values + added[..., None]).flatten(1).topk(count)`, but for the places of -inf and NaN."""
    rows, width, vocab = values.shape
    best = torch.full((rows, count), -math.inf, dtype=torch.float32)
    places = torch.zeros(rows, count, dtype=torch.long)
    inputs = values.contiguous(), added.float().contiguous()
    _best(parts_for(values.numel(), rows), best, places, *inputs, rows, width, vocab, count)
    return best, places


@Kernel
def _attend(
    part: Part,
    mixed: Array,
    scores: Array,
    queries: Array,
    table: Array,
    rows: Array,
    lengths: Array | None,
    bias: Array | None,
    groups: Value,
    each: Value,
    longest: Value,
    stride: Value,
    heads: Value,
    scale: Value,
    width: int,
) -> None:
    inner, scores = heads * width, scores + part.number * heads * longest
    first, last = part.of(groups)
    for query in loop(first * each, last * each):
        seen = rows + query // each * longest
        count = longest if lengths is None else lengths[query // each]
        for place in loop(0, count):  # A key's heads lie together in memory.
            for head in loop(0, heads):
                asked = queries + query * stride + head * width
                key, sums = table + 2 * inner * seen[place] + head * width, Variable(0.0, LANES)
                for at in unrolled(width):
                    sums.value = multiply_add(asked[at], key[at], sums.value)
                added = bias[head * longest + place] if bias else 0.0
                scores[head * longest + place] = multiply_add(total(sums.value), scale, added)
        for head in loop(0, heads):
            own, norm = scores + head * longest, Variable(0.0, LANES)
            top = highest(own, count)
            for at in across(count):
                own[at] = powers = at.only(exp(own[at] - top), 0.0)
                norm.value += powers
            inverse, values = 1 / total(norm.value), table + inner + head * width
            spans = unrolled(width)
            found = [Variable(0.0, LANES) for _ in spans]
            for place in loop(0, count):
                value = values + 2 * inner * seen[place]
                for at, sums in zip(spans, found, strict=True):
                    sums.value = multiply_add(own[place], value[at], sums.value)
            for at, sums in zip(spans, found, strict=True):
                (mixed + query * inner + head * width)[at] = sums.value * inverse


@Kernel
def _log_softmax(part: Part, logits: Array, out: Array, rows: Value, vocab: Value) -> None:
    for row in loop(*part.of(rows)):
        own, norm = logits + row * vocab, Variable(0.0, LANES)
        top = highest(own, vocab)
        for at in across(vocab):
            norm.value += at.only(exp(own[at] - top), 0.0)
        log_norm = log(total(norm.value))
        for at in across(vocab):
            (out + row * vocab)[at] = own[at] - top - log_norm


@Kernel
def _best(
    part: Part,
    best: Array,
    places: Array,
    values: Array,
    added: Array,
    rows: Value,
    width: Value,
    vocab: Value,
    count: Value,
) -> None:
    for row in loop(*part.of(rows)):
        ranked, at_places = best + row * count, places + row * count
        for beam in loop(0, width):
            own, before = values + (row * width + beam) * vocab, added[row * width + beam]
            for at in across(vocab):
                with when(anywhere(_beats(own[at] + before, ranked[count - 1]))):
                    for token in loop(at.start, smaller(vocab, at.start + LANES)):
                        place = beam * vocab + token
                        _insert(ranked, at_places, count, own[token] + before, place)


def _beats(new: Value, old: Value) -> Value:
    """As in torch, NaN is above every number."""
    return ((old >= new) ^ 1) & old.equals(old).spread(new.lanes)


def _insert(ranked: Array, places: Array, count: Value, value: Value, place: Value) -> None:
    with when(_beats(value, ranked[count - 1])):
        carried, its_place, moving = Variable(value), Variable(place), Variable(count < 0)
        for rank in loop(0, count):
            old, old_place = ranked[rank], places[rank]
            moving.value = where(moving.value, moving.value, _beats(value, old))
            with when(moving.value):
                ranked[rank], places[rank] = carried.value, its_place.value
                carried.value, its_place.value = old, old_place
