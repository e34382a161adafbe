"""fairseq's label-smoothed cross-entropy, summed in nats."""

import math
from typing import Any

import torch
from torch import Tensor

from pipetrain.model.linear import add_product_, gradient_of
from pipetrain.runtime.context import Context

# Logits held at once: within the cache on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_ROWS = 256  # Fewer make the matrix products slow.
_LOG2_E = math.log2(math.e)  # On some CPUs `exp` takes three times as long as `exp2`.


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
        vocab, scale = len(weight), context.loss_scale
        right, each = _weights(smoothing, vocab)
        rows = max(_MIN_ROWS, _LOGITS[x.device.type] // vocab)
        parts = max(1, round(len(x) / rows))
        terms, gradients = [], []
        for part, wanted in zip(x.to(cast.dtype).chunk(parts), labels.chunk(parts), strict=True):
            # One buffer goes from logits to slopes in place, with a single exponential.
            values, wanted = (part @ cast.T).to(weight.dtype), wanted[:, None]
            values.sub_(values.amax(1, keepdim=True))
            picked, total = values.gather(1, wanted), values.sum(1, keepdim=True)
            norm = values.mul_(_LOG2_E).exp2_().sum(1, keepdim=True)
            log_norm = norm.log()
            terms.append(torch.cat([log_norm - picked, vocab * log_norm - total], 1))
            if differentiate:
                values.mul_(scale / norm).sub_(each * scale)
                values.scatter_add_(1, wanted, values.new_full(wanted.shape, -right * scale))
                slope = values.to(cast.dtype)
                add_product_(gradient_of(weight), slope.T, part)
                gradients.append(slope @ cast)
        if differentiate:
            ctx.save_for_backward(torch.cat(gradients).to(x.dtype))
        nll, spread = (total.clone() for total in torch.cat(terms).sum(0, dtype=torch.float64))
        ctx.mark_non_differentiable(nll)
        return right * nll + each * spread if smoothing else nll.clone(), nll

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None, None
