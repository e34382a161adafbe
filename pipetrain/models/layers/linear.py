"""Layers whose backward pass adds straight into the weight's gradient.

Autograd would allocate a whole gradient for each chunk and then add it, which for small chunks
costs as much as the matrix product. A frozen weight gets none, and nothing is kept for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.products import project
from pipetrain.runtime.context import Context

BERT_DEVIATION = 0.02


def drawn(draw: Callable[[Tensor], object], *shape: int) -> nn.Parameter:
    """A new weight. One that is only an outline, on the meta device, needs no values."""
    weight = torch.empty(shape)
    if not weight.is_meta:
        draw(weight)
    return nn.Parameter(weight)


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_gradients(weight: Tensor, bias: Tensor | None, slopes: Tensor, x: Tensor | None) -> None:
    """Those of `x @ weight.T + bias`, whose own gradient is `slopes`. A frozen weight has no x."""
    if x is not None:
        if weight.dtype == x.dtype:
            gradient_of(weight).addmm_(slopes.T, x)
        else:
            gradient_of(weight).add_(slopes.T @ x)
    if bias is not None and bias.requires_grad:
        gradient_of(bias).add_(slopes.sum(0, dtype=bias.dtype))


class Linear(nn.Module):
    """A matrix for each of `roles`, stacked. Each starts as torch's, or as Xavier's with `gain`."""

    def __init__(
        self,
        stack: Stack,
        inputs: int,
        outputs: int,
        roles: tuple[str, ...],
        gain: float = 0,
        zero_bias: bool = False,
    ) -> None:
        super().__init__()
        self.roles, bert, rows = roles, stack.first_weights == "bert", len(roles) * outputs
        self.stacked_parts = len(roles)
        bound = gain * (6 / (inputs + outputs)) ** 0.5 if gain else inputs**-0.5
        bias_bound = 0 if zero_bias or bert else inputs**-0.5
        self.weight = drawn(
            lambda t: t.normal_(std=BERT_DEVIATION) if bert else t.uniform_(-bound, bound),
            rows,
            inputs,
        )
        self.bias = (
            drawn(lambda t: t.uniform_(-bias_bound, bias_bound), rows) if stack.bias else None
        )
        self.lora: LoRA | None = None

    def forward(self, context: Context, x: Tensor) -> Tensor:
        if context.dtype is not None:
            x = x.to(context.dtype)
        if torch.is_grad_enabled():
            projected = _Linear.apply(x, self.weight, self.bias, context)
        else:
            projected = project(x, context.cast(self.weight), context.cast(self.bias))
        return projected if self.lora is None else self.lora(x, projected)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, context: Context
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.bias, ctx.cast = weight, bias, context.cast(weight)
        ctx.backward_pass = context.backward
        return project(x, ctx.cast, context.cast(bias))

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, None, None, None]:
        if any(ctx.needs_input_grad[1:3]):
            work = partial(add_gradients, ctx.weight, ctx.bias, slopes, *ctx.saved_tensors)
            ctx.backward_pass.for_weights(work)
        return project(slopes, ctx.cast.T) if ctx.needs_input_grad[0] else None, None, None, None


class Lookup(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, fixed_row: int | None) -> Tensor:
        ctx.weight, ctx.tokens, ctx.fixed_row = weight, tokens, fixed_row
        return weight.index_select(0, tokens).to(torch.promote_types(weight.dtype, torch.float32))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        if ctx.fixed_row is not None:
            gradient = gradient * (ctx.tokens != ctx.fixed_row)[:, None]
        gradient_of(ctx.weight).index_add_(0, ctx.tokens, gradient)
        return None, None, None
