"""From logits to the terms of a loss and, in their place, its slopes."""

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, across
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import LANES, Value, Variable, loop, when, where
from pipetrain.kernels.maths import exp, highest, log, multiply_add, total


def cross_entropy(
    logits: Tensor, labels: Tensor, weight: float | None, shares: tuple[float, float], alpha: float
) -> Tensor:
    """Three sums: minus the labels' log-probabilities, minus all, and R-Drop's divergence.

    `logits` is [views, N, vocab], with one view or two. `labels` is [N], and a negative one counts
    for nothing. Unless `weight` is None, the logits become the slopes of `weight` times the loss,
    which takes the first two sums by their `shares` and the third `alpha` times.
    """
    views, rows, vocab = logits.shape
    assert labels.shape == (rows,) and views <= 2
    terms = torch.zeros(rows, 3, dtype=torch.float32)
    numbers = rows, vocab, None if weight is None else float(weight), *map(float, (*shares, alpha))
    parts = parts_for(logits.numel(), rows)
    _cross_entropy(parts, logits, labels.contiguous(), terms, *numbers, views=views)
    return terms.sum(0, dtype=torch.float64)


@Kernel
def _cross_entropy(
    part: Part,
    logits: Array,
    labels: Array,
    terms: Array,
    rows: Value,
    vocab: Value,
    weight: Value | None,
    right: Value,
    each: Value,
    alpha: Value,
    views: int,
) -> None:
    for row in loop(*part.of(rows)):
        label, own = labels[row], [logits + (view * rows + row) * vocab for view in range(views)]
        tops = [highest(view, vocab) for view in own]
        # With the gap between the views' logits, the divergence is half the gap between its means.
        sums, norms, gaps = ([Variable(0.0, LANES) for _ in own] for _ in range(3))
        for at in across(vocab):
            shifted = [at.only(view[at] - top, 0.0) for view, top in zip(own, tops, strict=True)]
            for view, values in enumerate(shifted):
                powers = at.only(exp(values), 0.0)
                sums[view].value += values
                norms[view].value += powers
                if views > 1:
                    gap = values - shifted[1 - view]
                    gaps[view].value = multiply_add(powers, gap, gaps[view].value)
        norm = [total(variable.value) for variable in norms]
        mean_gap = [total(gaps[view].value) / norm[view] for view in range(views)]
        with when((label >= 0) & (label < vocab)):
            for view in range(views):
                log_norm = log(norm[view])
                terms[3 * row] += log_norm - (own[view][label] - tops[view])
                of_all = vocab.to("float", "sitofp") * log_norm - total(sums[view].value)
                terms[3 * row + 1] += of_all
                terms[3 * row + 2] += mean_gap[view] * 0.5
        if weight is None:
            continue
        counted, inverse = where(label >= 0, weight, 0.0), [1 / value for value in norm]
        for at in across(vocab):
            shifted = [view[at] - top for view, top in zip(own, tops, strict=True)]
            chances = [exp(values) * scale for values, scale in zip(shifted, inverse, strict=True)]
            wanted = where(at.places.equals(label.to("i32", "trunc")), right + each, each)
            for view in range(views):
                slopes = chances[view] - wanted
                if views > 1:
                    gap = shifted[view] - shifted[1 - view] - mean_gap[view]
                    apart = multiply_add(chances[view], gap, chances[view] - chances[1 - view])
                    slopes = multiply_add(apart, alpha * 0.5, slopes)
                own[view][at] = slopes * counted
