"""The feed-forward activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import gating as kernel
from pipetrain.operators.dispatch import FastFunction, Operator

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "relu_squared": lambda x: (rectified := x.relu()) * rectified,
    "swish": F.silu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}
BACKWARD_PASSES: dict[str, Callable[..., Tensor]] = {
    "gelu": torch.ops.aten.gelu_backward.grad_input,
    "gelu_accurate": partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    "gelu_fast": partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    "swish": torch.ops.aten.silu_backward.grad_input,
}
"""Each takes the output's gradient and the input, and writes to `grad_input`."""


@Operator
def activation(x: Tensor, name: str, inplace: bool = False) -> Tensor:
    """Apply the activation that fairseq calls `name`. With `inplace`, x may be overwritten."""
    return ACTIVATIONS[name](x)


@Operator
def gated_activation(x: Tensor, name: str) -> Tensor:
    """Return `activation(gate) * up`, where the gate is the first half of each row of x."""
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[name](gate) * up


def relu_in_place(x: Tensor, name: str, inplace: bool) -> Tensor:
    return x.relu_()


class KernelGating(FastFunction):
    """One pass in each direction, and only the input is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = name
        return kernel.forward(x, name)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return kernel.backward(grad_output, ctx.saved_tensors[0], ctx.activation), None


class RecomputedGating(FastFunction):
    """Keeps only the input, and writes the two halves of its gradient side by side."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation, (gate, up) = name, x.chunk(2, -1)
        return ACTIVATIONS[name](gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (x,), name = ctx.saved_tensors, ctx.activation
        grad_x = torch.empty_like(x)
        (gate, up), (grad_gate, grad_up) = x.chunk(2, -1), grad_x.chunk(2, -1)
        torch.mul(grad_output, ACTIVATIONS[name](gate), out=grad_up)
        BACKWARD_PASSES[name](grad_output * up, gate, grad_input=grad_gate)
        return grad_x, None
