"""The product with a frozen matrix that has LoRA's adapters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer
from pipetrain.operators.linears import linear
from pipetrain.operators.products import add_grad_weight, linear_forward, linear_grad_input
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import Weight


class AdaptedPart(NamedTuple):
    """Where one adapted part of a stacked matrix lies."""

    outputs: slice
    """Its rows of the frozen matrix."""
    down: slice
    """Its rows of `Adapters.down`."""
    up: slice
    """Its rows of `Adapters.up`."""


class Adapters(NamedTuple):
    """Each part of the matrix gains `scale * up[part.up] @ down[part.down]`."""

    down: Tensor
    up: Tensor
    parts: tuple[AdaptedPart, ...]
    scale: float


@Operator
def adapted_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Adapters, context: Context
) -> Tensor:
    """Return `linear` with the adapters' share added."""
    x = context.cast(x)
    return add_adapters_(linear(x, weight, bias, context), x, adapters, context)


def add_adapters_(output: Tensor, x: Tensor, adapters: Adapters, context: Context) -> Tensor:
    """Add the adapters' share to the frozen matrix's output for x."""
    x, down, up = context.cast(x), context.cast(adapters.down), context.cast(adapters.up)
    hidden = x @ down.T * adapters.scale
    for part in adapters.parts:
        output[:, part.outputs] += hidden[:, part.down] @ up[part.up].T
    return output


def accumulating_adapted_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Adapters, context: Context
) -> Tensor:
    """Compute `adapted_linear` in products alone, which do the scaling and the adding too."""
    anchor = None if x.requires_grad else adapters.up  # See `graph_anchor`.
    return _AdaptedLinear.run(x, anchor, (weight, bias), adapters, context)


class _AdaptedLinear(FastFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Any, frozen: tuple, adapters: Adapters, context: Context
    ) -> Tensor:
        ctx.weights, ctx.adapters = (adapters.down, adapters.up), adapters
        x, weight, bias, down, up = map(context.cast, (x, *frozen, *ctx.weights))
        output = linear_forward(x, weight, bias)
        hidden = x.new_empty(len(x), len(down)).addmm_(x, down.T, beta=0, alpha=adapters.scale)
        for part in adapters.parts:
            output[:, part.outputs].addmm_(hidden[:, part.down], up[part.up].T)
        ctx.save_for_backward(x, hidden)
        ctx.cast_weights = weight, down, up
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden), (weight, down, up) = ctx.saved_tensors, ctx.cast_weights
        grad_down, grad_up = map(grad_buffer, ctx.weights)
        grad_hidden, scale = torch.empty_like(hidden), ctx.adapters.scale
        for part in ctx.adapters.parts:
            grad_part = grad_output[:, part.outputs]
            add_grad_weight(grad_up[part.up], grad_part, hidden[:, part.down])
            grad_hidden[:, part.down].addmm_(grad_part, up[part.up], beta=0, alpha=scale)
        add_grad_weight(grad_down, grad_hidden, x)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = linear_grad_input(grad_output, weight, x.dtype).addmm_(grad_hidden, down)
        return grad_x, None, None, None, None
