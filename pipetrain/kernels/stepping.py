"""What one step of decoding needs: attention for a single query, and log-probabilities."""

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, across, unrolled
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import LANES, Value, Variable, loop
from pipetrain.kernels.maths import exp, highest, log, multiply_add, total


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
