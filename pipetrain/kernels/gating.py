"""Gated activations of the form `gate * sigmoid(f(gate)) * up`, forwards and backwards."""

import math
from collections.abc import Callable

from torch import Tensor

from pipetrain.kernels.arrays import Array, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import exp, fma
from pipetrain.kernels.language import Number, Value, loop, where

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _swish(gate: Value) -> tuple[Value, Number]:
    return gate, 1.0


def _tanh_gelu(gate: Value) -> tuple[Value, Number]:
    square = gate * gate
    return gate * fma(square, _GELU_CUBIC, _GELU_LINEAR), fma(square, 3 * _GELU_CUBIC, _GELU_LINEAR)


SIGMOID_INPUTS: dict[str, Callable[[Value], tuple[Value, Number]]] = {
    "swish": _swish,
    "gelu_accurate": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
}
"""For each activation, the function that gives `f(gate)` and its derivative."""


def forward(x: Tensor, name: str) -> Tensor:
    """Return the output of `operators.gated_activation`."""
    rows, width = x.shape[0], x.shape[1] // 2
    output = x.new_empty(rows, width)
    _forward(task_count(x.numel(), rows), output, x.contiguous(), rows, width, name=name)
    return output


def backward(grad_output: Tensor, x: Tensor, name: str) -> Tensor:
    """Return the gradient of x."""
    grad_x, inputs = x.new_empty(x.shape), (grad_output.contiguous(), x.contiguous())
    _backward(task_count(x.numel(), len(x)), grad_x, *inputs, *grad_output.shape, name=name)
    return grad_x


def _sigmoid(x: Value) -> tuple[Value, Value]:
    """Return the sigmoid and its derivative."""
    decay = exp(where(x < 0, x, 0 - x))
    upper = 1 / (1 + decay)
    lower = decay * upper
    return where(x < 0, lower, upper), lower * upper


@Kernel
def _forward(
    task: KernelTask, output: Array, x: Array, rows: Value, width: Value, name: str
) -> None:
    for row in loop(*task.range_of(rows)):
        gates = x + 2 * row * width
        for index in vector_loop(width):
            gate, up = gates[index], (gates + width)[index]
            sigmoid, _ = _sigmoid(SIGMOID_INPUTS[name](gate)[0])
            (output + row * width)[index] = gate * sigmoid * up


@Kernel
def _backward(
    task: KernelTask,
    grad_x: Array,
    grad_output: Array,
    x: Array,
    rows: Value,
    width: Value,
    name: str,
) -> None:
    for row in loop(*task.range_of(rows)):
        gates, grad_gates = x + 2 * row * width, grad_x + 2 * row * width
        for index in vector_loop(width):
            gate, up, grad = (
                gates[index],
                (gates + width)[index],
                (grad_output + row * width)[index],
            )
            inner, inner_slope = SIGMOID_INPUTS[name](gate)
            sigmoid, slope = _sigmoid(inner)
            grad_gates[index] = grad * up * fma(gate * slope, inner_slope, sigmoid)
            (grad_gates + width)[index] = grad * gate * sigmoid
