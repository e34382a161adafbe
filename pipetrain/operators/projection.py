"""From the decoder's output to a loss, a slice of positions at a time.

The logits are the largest tensor of an update, so no form holds all of them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pipetrain.operators import losses
from pipetrain.operators.decoding_products import decoding_linear
from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer
from pipetrain.operators.linears import linear
from pipetrain.operators.products import add_grad_weight, linear_grad_input
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import Weight

_MIN_ROWS = 256  # Fewer make the matrix products slow. In 16 bits, twice as many take no more room.


class Projection(NamedTuple):
    """Logits that are not computed yet: `hidden @ weight.T + bias`."""

    hidden: Tensor  # [N, d]
    weight: Weight  # [vocab, d]
    bias: Tensor | None = None
    new_ids: Tensor | None = None
    new_weight: Tensor | None = None
    """Rows that stand in for the rows `new_ids` of the weight."""
    soft_cap: float = 0.0
    """If not 0, the logits become `soft_cap * tanh(logits / soft_cap)`."""

    def compute(self, context: Context, hidden: Tensor) -> Tensor:
        """Return the logits of some rows of `self.hidden`."""
        product: Callable[..., Tensor] = decoding_linear if context.is_decoding else linear
        logits = product(hidden, self.weight, self.bias, context)
        if self.new_ids is not None and self.new_weight is not None:
            bias = None if self.bias is None else self.bias[self.new_ids]
            logits.index_copy_(1, self.new_ids, product(hidden, self.new_weight, bias, context))
        if not self.soft_cap:
            return logits
        if logits.requires_grad:
            return torch.tanh(logits / self.soft_cap) * self.soft_cap
        return logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)

    def cap_slopes(self, logits: Tensor) -> Tensor | None:
        """Return the soft cap's derivative at these results of `compute`, if there is a cap."""
        if not self.soft_cap:
            return None
        return torch.addcmul(logits.new_ones(()), logits, logits, value=-(self.soft_cap**-2))

    def has_plain_weights(self) -> bool:
        """Return whether the weights are leaves with a `.grad` of their own, and the bias fixed."""
        are_leaves = self.weight.is_leaf and (self.new_weight is None or self.new_weight.is_leaf)
        return are_leaves and (self.bias is None or not self.bias.requires_grad)

    def backward(
        self, context: Context, hidden: Tensor, grad_logits: Tensor, cap_slopes: Tensor | None
    ) -> Tensor | None:
        """Add to the weights' gradients, and return that of the rows `hidden` if it is needed."""
        if cap_slopes is not None:
            grad_logits.mul_(cap_slopes)
        products = [(self.weight, grad_logits)]
        if self.new_ids is not None and self.new_weight is not None:
            products.append((self.new_weight, grad_logits.index_select(1, self.new_ids)))
            grad_logits.index_fill_(1, self.new_ids, 0)
        grad_hidden = None
        for weight, grad in products:
            if isinstance(weight, Tensor) and weight.requires_grad:
                add_grad_weight(grad_buffer(weight), grad, hidden)
            if self.hidden.requires_grad:
                part = linear_grad_input(grad, context.cast(weight), self.hidden.dtype)
                grad_hidden = part if grad_hidden is None else grad_hidden.add_(part)
        return grad_hidden


class TokenLoss(Protocol):
    """A loss that is a sum over positions. `objectives.objective.Objective` describes both."""

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def sums_and_grad(self, logits: Tensor, labels: Tensor, scale: float | None) -> Tensor: ...


@Operator
def projected_loss(
    logits: Projection | Tensor, labels: Tensor, loss: TokenLoss, context: Context
) -> Tensor:
    """Return `loss.sums` for labels of [views, N], and logits of [views * N, vocab]."""
    return torch.stack(_map_slices(loss.sums, logits, labels, context)).sum(0, dtype=torch.float64)


@Operator
def label_log_probs(logits: Projection | Tensor, labels: Tensor, context: Context) -> Tensor:
    """Return the log-probability of each of N labels, and 0 where there is none."""
    return torch.cat(_map_slices(_log_probs_of, logits, labels[None], context))


def _log_probs_of(logits: Tensor, labels: Tensor) -> Tensor:
    return -losses.cross_entropy_terms(logits, labels)[0]


def _map_slices(
    function: Callable[[Tensor, Tensor], Tensor],
    logits: Projection | Tensor,
    labels: Tensor,
    context: Context,
) -> list[Tensor]:
    """Apply a function to each slice's logits and labels. Backward passes compute them again."""

    def apply(rows: Tensor, labels: Tensor) -> Tensor:
        values = rows if isinstance(logits, Tensor) else logits.compute(context, rows)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        return function(values.view(*labels.shape, -1), labels)

    if isinstance(logits, Tensor):
        return [apply(logits, labels)]
    slices = _slices(logits, labels, context)
    if len(slices) == 1 or not torch.is_grad_enabled():
        return [apply(*pair) for pair in slices]
    return [checkpoint(apply, *s, use_reentrant=False, preserve_rng_state=False) for s in slices]


def _slices(logits: Projection, labels: Tensor, context: Context) -> list[tuple[Tensor, Tensor]]:
    """Cut the positions into slices, each as hidden states [views * n, d] and labels [views, n]."""
    hidden = context.cast(logits.hidden)
    at_once = losses.LOGITS_AT_ONCE["cpu" if hidden.is_cpu else "cuda"] // len(logits.weight)
    count = math.ceil(len(hidden) / max(at_once, _MIN_ROWS * (2 if hidden.itemsize == 2 else 1)))
    by_view = hidden.unflatten(0, labels.shape)
    pairs = zip(by_view.chunk(count, 1), labels.chunk(count, 1), strict=True)
    return [(rows.flatten(0, 1), slice_labels) for rows, slice_labels in pairs]


def eager_projected_loss(
    logits: Projection, labels: Tensor, loss: TokenLoss, context: Context
) -> Tensor:
    """Differentiate each slice in the forward pass, while its logits are at hand."""
    return _EagerLoss.run(*_differentiable_inputs(logits), logits, labels, loss, context)


def recomputed_label_log_probs(logits: Projection, labels: Tensor, context: Context) -> Tensor:
    """Keep no logits. The backward pass computes them again, and turns them into gradients."""
    return _LabelLogProbs.run(*_differentiable_inputs(logits), logits, labels[None], context)


def _differentiable_inputs(logits: Projection) -> tuple[Tensor, Weight, Tensor | None]:
    """Return the tensors that autograd must be shown, since it does not look into a tuple."""
    return logits.hidden, logits.weight, logits.new_weight


class _EagerLoss(FastFunction):
    """The weights get their gradients at once, for the loss's weight that the context gives."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        logits, labels, loss, context = arguments[3:]
        ctx.scale = context.backward.loss_weight if any(ctx.needs_input_grad) else None
        sums, grads = [], []
        for hidden, slice_labels in _slices(logits, labels, context):
            values = logits.compute(context, hidden)
            slopes = None if ctx.scale is None else logits.cap_slopes(values)
            sums.append(
                loss.sums_and_grad(values.view(*slice_labels.shape, -1), slice_labels, ctx.scale)
            )
            if (
                ctx.scale is not None
                and (grad := logits.backward(context, hidden, values, slopes)) is not None
            ):
                grads.append(grad.unflatten(0, slice_labels.shape))
        ctx.save_for_backward(torch.cat(grads, 1).flatten(0, 1) if grads else None)
        return torch.stack(sums).sum(0, dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(
            (grad_sums[0] == ctx.scale) & ~grad_sums[1:].any(),
            "the loss was changed after it had been differentiated; change it in an Objective",
        )
        return ctx.saved_tensors[0], *[None] * 6


class _LabelLogProbs(FastFunction):
    """Each label's log-probability. Its gradient is the weight that the token gets in the loss."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        logits, labels, context = ctx.arguments = arguments[3:]
        ctx.save_for_backward(logits.hidden)  # Autograd then refuses a change in place.
        log_probs = []
        for hidden, slice_labels in _slices(logits, labels, context):
            values = logits.compute(context, hidden)
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            log_probs.append(_log_probs_of(values[None], slice_labels))
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, context = ctx.arguments
        slices = _slices(logits._replace(hidden=ctx.saved_tensors[0]), labels, context)
        all_scales = grad_log_probs.neg().split([len(hidden) for hidden, _ in slices])
        grads = []
        for (hidden, slice_labels), scales in zip(slices, all_scales, strict=True):
            values = logits.compute(context, hidden)
            slopes = logits.cap_slopes(values)
            losses.cross_entropy(values[None], slice_labels, (1.0, 0.0, 0.0), scales)
            grads.append(logits.backward(context, hidden, values, slopes))
        return torch.cat(grads) if ctx.needs_input_grad[0] else None, *[None] * 5
