"""Cross-entropy, and differentiating a loss so that the gradient takes the logits' place."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pipetrain.operators.dispatch import Operator

NO_LABEL = -100
"""A position with this label adds nothing to any sum. torch's losses ignore it too."""
LOGITS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}
"""Few enough to stay in a CPU's cache, and enough to fill a GPU."""

Coefficients = tuple[float, float, float]
"""How much each of the three terms of `cross_entropy_terms` adds to a loss."""


def cross_entropy_terms(logits: Tensor, labels: Tensor) -> Tensor:
    """Return three terms for each position, [3, N], from [views, N, vocab] and [views, N].

    The first is the label's negative log-probability, and the second the sum of all tokens'; both
    are summed over the views. The third is the symmetric KL divergence of exactly two views.
    """
    log_probs, has_label = logits.log_softmax(-1), labels != NO_LABEL
    of_labels = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    nll, smoothing = (-terms.where(has_label, 0).sum(0) for terms in (of_labels, log_probs.sum(-1)))
    divergence = torch.zeros_like(nll)
    if len(logits) == 2:
        first, second = log_probs
        divergence = ((first.exp() - second.exp()) * (first - second)).sum(-1) / 2
    return torch.stack([nll, smoothing, divergence.where(has_label[0], 0)])


@Operator
def cross_entropy(
    logits: Tensor, labels: Tensor, coefficients: Coefficients, scales: Tensor | None
) -> Tensor:
    """Return the three sums of `cross_entropy_terms`, outside autograd.

    Given `scales`, [N], also overwrite the logits with a gradient: that of the terms times their
    `coefficients`, summed over the positions times their scales.
    """

    def sums_and_loss(piece: Tensor, rows: slice) -> tuple[Tensor, Tensor | None]:
        terms = cross_entropy_terms(piece, labels[:, rows])
        losses = sum(weight * term for weight, term in zip(coefficients, terms, strict=True))
        return terms.sum(1), None if scales is None else (losses * scales[rows]).sum()

    return differentiate_in_place(logits, sums_and_loss, needs_grad=scales is not None)


def differentiate_in_place(
    logits: Tensor,
    sums_and_loss: Callable[[Tensor, slice], tuple[Tensor, Tensor | None]],
    needs_grad: bool,
) -> Tensor:
    """Add up the sums of pieces of the logits, and replace each piece by its loss's gradient.

    `sums_and_loss` gets some positions' logits in full precision, and the slice that they are.
    """
    totals = []
    for rows, piece in _float_pieces(logits):
        with torch.set_grad_enabled(needs_grad):
            sums, loss = sums_and_loss(piece.requires_grad_(needs_grad), rows)
        if needs_grad and loss is not None:
            logits[:, rows] = torch.autograd.grad(loss, piece)[0]
        totals.append(sums.detach())
    return torch.stack(totals).sum(0, dtype=torch.float64)


def in_place_cross_entropy(
    logits: Tensor, labels: Tensor, coefficients: Coefficients, scales: Tensor | None
) -> Tensor:
    """Compute `cross_entropy` for one view in one buffer, with a single exponential."""
    vocab, (nll_weight, smoothing_weight, _) = logits.shape[-1], coefficients
    sums = logits.new_zeros(3, dtype=torch.float64)
    for rows, (values,) in _float_pieces(logits):
        has_label, label = labels[0, rows, None] != NO_LABEL, labels[0, rows, None].clamp(min=0)
        largest = values.amax(1, keepdim=True)
        values = values - largest if scales is None else values.sub_(largest)
        of_label, logit_sum = values.gather(1, label), values.sum(1, keepdim=True)
        exp_sum = values.exp_().sum(1, keepdim=True)
        log_sum = exp_sum.log()
        terms = torch.cat([log_sum - of_label, vocab * log_sum - logit_sum], 1)
        sums[:2] += terms.mul_(has_label).sum(0, dtype=torch.float64)
        if scales is not None:
            scale = scales[rows, None].to(values.dtype) * has_label
            values.mul_(scale * (nll_weight + vocab * smoothing_weight) / exp_sum)
            values.sub_(smoothing_weight * scale).scatter_add_(1, label, -nll_weight * scale)
            if values.dtype != logits.dtype:
                logits[0, rows] = values
    return sums


def _float_pieces(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the positions, each with its logits in at least float32."""
    positions, dtype = logits.shape[1], torch.promote_types(logits.dtype, torch.float32)
    pieces = math.ceil(logits.numel() / LOGITS_AT_ONCE["cpu" if logits.is_cpu else "cuda"])
    size = math.ceil(positions / pieces)
    for start in range(0, positions, size):
        rows = slice(start, start + size)
        yield rows, logits[:, rows].detach().to(dtype)
