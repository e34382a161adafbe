"""Cross-entropy, and differentiating a loss so that the gradient takes the logits' place."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.dispatch import Operator

NO_LABEL = -100
"""A position with this label adds nothing to any sum. torch's losses ignore it too."""
LOGITS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}
"""Few enough to stay in a CPU's cache, and enough to fill a GPU."""
_LOG_FLOAT16_RANGE = 15 * math.log(2)  # Exponentials are scaled up so far, lest small ones vanish.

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
    totals, dtype = [], torch.promote_types(logits.dtype, torch.float32)
    for rows in _pieces(logits):
        piece = logits[:, rows].detach().to(dtype)
        with torch.set_grad_enabled(needs_grad):
            sums, loss = sums_and_loss(piece.requires_grad_(needs_grad), rows)
        if needs_grad and loss is not None:
            logits[:, rows] = torch.autograd.grad(loss, piece)[0]
        totals.append(sums.detach())
    return torch.stack(totals).sum(0, dtype=torch.float64)


def in_place_cross_entropy(
    logits: Tensor, labels: Tensor, coefficients: Coefficients, scales: Tensor | None
) -> Tensor:
    """Compute `cross_entropy` for one view in six passes, with a single exponential."""
    values, dtype = logits[0], torch.promote_types(logits.dtype, torch.float32)
    vocab, (nll_weight, smoothing_weight, _) = values.shape[1], coefficients
    has_label, label = labels.T != NO_LABEL, labels.T.clamp(min=0)
    of_label, logit_sum = values.gather(1, label), values.sum(1, keepdim=True, dtype=dtype)
    shift = values.amax(1, keepdim=True).to(dtype)
    if values.dtype == torch.float16:
        shift -= _LOG_FLOAT16_RANGE
    # A 16-bit exponential is rounded far less than its logit was, so it can take the logit's place.
    exps = torch.empty_like(values) if scales is None else values
    for rows in _pieces(logits):
        if values.dtype == dtype:
            torch.sub(values[rows], shift[rows], out=exps[rows]).exp_()
        else:
            torch.exp(values[rows] - shift[rows], out=exps[rows])
    exp_sum = exps.sum(1, keepdim=True, dtype=dtype)
    log_sum = exp_sum.log().add_(shift)
    terms = torch.cat([log_sum - of_label, vocab * log_sum - logit_sum], 1)
    if scales is not None:
        scale = scales[:, None] * has_label
        factor = scale * (nll_weight + vocab * smoothing_weight) / exp_sum
        offset = scale * -smoothing_weight
        # The label's gradient is a difference of like numbers, so it is taken before rounding.
        grad_label = torch.addcmul(offset - nll_weight * scale, exps.gather(1, label), factor)
        torch.addcmul(offset, exps, factor, out=exps).scatter_(1, label, grad_label.to(exps.dtype))
    return F.pad(terms.mul_(has_label).sum(0, dtype=torch.float64), (0, 1))


def two_view_cross_entropy(
    logits: Tensor, labels: Tensor, coefficients: Coefficients, scales: Tensor | None
) -> Tensor:
    """Compute `cross_entropy` for R-Drop's two views, with the gradient worked out by hand."""
    dtype, vocab = torch.promote_types(logits.dtype, torch.float32), logits.shape[2]
    nll_weight, smoothing_weight, divergence_weight = coefficients
    has_labels, labels = labels[..., None] != NO_LABEL, labels[..., None].clamp(min=0)
    sums = []
    for rows in _pieces(logits):
        has_label, label = has_labels[:, rows], labels[:, rows]
        log_probs = logits[:, rows].log_softmax(2, dtype=dtype)
        terms = -torch.cat([log_probs.gather(2, label), log_probs.sum(2, keepdim=True)], 2)
        work = torch.empty_like(log_probs)
        for view in (0, 1):
            torch.sub(log_probs[view], log_probs[1 - view], out=work[view])
        probs = log_probs.exp_()
        kl = work.mul_(probs).sum(2, keepdim=True)  # Each view's divergence from the other.
        terms = torch.cat([terms * has_label, kl / 2 * has_label[0]], 2)
        sums.append(terms.sum((0, 1), dtype=torch.float64))
        if scales is not None:
            scale = scales[rows, None] * has_label
            kl_scale = scale[0] * (divergence_weight / 2)
            factor = scale * (nll_weight + vocab * smoothing_weight) + kl_scale * (1 - kl)
            for view in (0, 1):
                work[view].sub_(probs[1 - view])
            torch.addcmul(scale * -smoothing_weight, work, kl_scale, out=work)
            work.scatter_add_(2, label, -nll_weight * scale)
            torch.addcmul(work, probs, factor, out=logits[:, rows])
    return torch.stack(sums).sum(0)


def _pieces(logits: Tensor) -> list[slice]:
    """Return slices of the positions, each with few enough logits to be held in float32."""
    positions = logits.shape[1]
    pieces = math.ceil(logits.numel() / LOGITS_AT_ONCE["cpu" if logits.is_cpu else "cuda"])
    size = math.ceil(positions / pieces)
    return [slice(start, start + size) for start in range(0, positions, size)]
