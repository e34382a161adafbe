"""The product with a weight matrix, in the precision of the context."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer, graph_anchor
from pipetrain.operators.products import (
    add_grad_bias,
    add_grad_weight,
    linear_forward,
    linear_grad_input,
)
from pipetrain.operators.quantized import dense
from pipetrain.runtime.context import Backward, Context
from pipetrain.runtime.quantized import QuantizedMatrix, Weight


@Operator
def linear(x: Tensor, weight: Weight, bias: Tensor | None, context: Context) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x, weight, bias = context.cast(x), context.cast(weight), context.cast(bias)
    if isinstance(weight, QuantizedMatrix):  # Autograd would keep the dequantised matrix.
        return checkpoint(_product, x, weight, bias, use_reentrant=False, preserve_rng_state=False)
    return F.linear(x, weight, bias)


def _product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return F.linear(x, dense(weight, x.dtype), bias)


def accumulating_linear(x: Tensor, weight: Tensor, bias: Tensor | None, context: Context) -> Tensor:
    """Compute `linear`, and add straight to the weights' gradients, at once or in a later pass."""
    return _AccumulatingLinear.run(x, graph_anchor(x, weight, bias), (weight, bias), context)


class _AccumulatingLinear(FastFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Any, weights: tuple, context: Context) -> Tensor:
        weight, bias = ctx.weights = weights
        is_trained, ctx.dtype = weight.requires_grad, x.dtype
        if context.dtype is not None:
            x, weight, bias = context.cast(x), context.cast(weight), context.cast(bias)
        if is_trained:
            ctx.save_for_backward(x)
        ctx.cast_weight, ctx.backward_pass = weight, context.backward
        return linear_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias = ctx.weights
        x = ctx.saved_tensors[0] if weight.requires_grad else None
        bias = bias if bias is not None and bias.requires_grad else None
        if x is not None or bias is not None:
            backward = ctx.backward_pass
            backward.run_or_defer(partial(_add_grads, weight, bias, grad_output, x, backward))
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = linear_grad_input(grad_output, ctx.cast_weight, ctx.dtype)
        return grad_x, None, None, None


def _add_grads(
    weight: Tensor, bias: Tensor | None, grad_output: Tensor, x: Tensor | None, backward: Backward
) -> None:
    """Add to the weight's gradient if x is given, and to the bias's if that is given."""
    if x is not None:
        add_grad_weight(grad_buffer(weight), grad_output, x)
    if bias is not None:
        add_grad_bias(grad_buffer(bias), grad_output, backward)
