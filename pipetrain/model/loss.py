"""fairseq's label-smoothed cross-entropy, summed in nats."""

from typing import Any

import torch
from torch import Tensor

from pipetrain.model.linear import add_product_, gradient_of
from pipetrain.runtime.context import Context

# Logits held at once: within the cache on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_ROWS = 256  # Fewer make the matrix products slow.


def _weights(smoothing: float, vocab: int) -> tuple[float, float]:
    """Of the right token and of every token. Unlike torch, fairseq spreads over vocab - 1."""
    each = smoothing / (vocab - 1)
    return 1 - smoothing - each, each


def smoothed_loss(log_probs: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The loss and the negative log-likelihood, from [N, vocab] and [N]."""
    right, each = _weights(smoothing, log_probs.shape[1])
    nll = -log_probs.gather(1, labels[:, None]).sum()
    return (right * nll - each * log_probs.sum() if smoothing else nll.clone()), nll


def projected_loss(
    context: Context, x: Tensor, weight: Tensor, labels: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """`smoothed_loss` of `x @ weight.T`, without ever holding all the logits."""
    return _ProjectedLoss.apply(x, weight, labels, smoothing, context, torch.is_grad_enabled())


class _ProjectedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each part's logits are at hand.

    That is sound because the context says what the backward pass will start from.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        context: Context,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        cast = context.cast(weight)
        right, each = _weights(smoothing, len(weight))
        rows = max(_MIN_ROWS, _LOGITS[x.device.type] // len(weight))
        parts = max(1, round(len(x) / rows))
        sums, gradients = [], []
        for part, wanted in zip(x.to(cast.dtype).chunk(parts), labels.chunk(parts), strict=True):
            log_probs = (part @ cast.T).log_softmax(1, dtype=weight.dtype)
            sums.append(torch.stack(smoothed_loss(log_probs, wanted, smoothing)))
            if differentiate:
                slope = log_probs.exp_().sub_(each)
                slope.scatter_add_(1, wanted[:, None], slope.new_full((len(part), 1), -right))
                if context.loss_scale != 1:
                    slope.mul_(context.loss_scale)
                slope = slope.to(cast.dtype)
                add_product_(gradient_of(weight), slope.T, part)
                gradients.append(slope @ cast)
        if differentiate:
            ctx.save_for_backward(torch.cat(gradients).to(x.dtype))
        loss, nll = (total.clone() for total in torch.stack(sums).sum(0))
        ctx.mark_non_differentiable(nll)
        return loss, nll

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None, None
