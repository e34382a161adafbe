"""Layers whose backward pass adds straight into the weight's gradient.

Autograd would allocate a whole gradient for each chunk and then add it, which for small chunks
costs as much as the matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.runtime.context import Context


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


class Linear(nn.Module):
    """Starts as torch's does, or as Xavier's with `gain`, taken for each of `parts` matrices."""

    def __init__(
        self, inputs: int, outputs: int, *, parts: int = 1, gain: float = 0, zero_bias: bool = False
    ) -> None:
        super().__init__()
        bound = gain * (6 / (inputs + outputs)) ** 0.5 if gain else inputs**-0.5
        bias_bound = 0 if zero_bias else inputs**-0.5
        self.weight = nn.Parameter(torch.empty(parts * outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(parts * outputs).uniform_(-bias_bound, bias_bound))

    def forward(self, context: Context, x: Tensor) -> Tensor:
        if context.dtype is not None:
            x = x.to(context.dtype)
        if torch.is_grad_enabled():
            return _Linear.apply(x, self.weight, self.bias, context)
        return F.linear(x, context.cast(self.weight), context.cast(self.bias))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, context: Context) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.bias, ctx.cast = weight, bias, context.cast(weight)
        return F.linear(x, ctx.cast, context.cast(bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        add_product_(gradient_of(ctx.weight), gradient.T, x)
        gradient_of(ctx.bias).add_(gradient.sum(0, dtype=ctx.bias.dtype))
        return gradient @ ctx.cast, None, None, None


class Lookup(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.weight, ctx.tokens = weight, tokens
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        gradient_of(ctx.weight).index_add_(0, ctx.tokens, gradient)
        return None, None
