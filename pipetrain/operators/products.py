"""The matrix products of a linear layer's two passes. Autograd does not see these."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import few_rows
from pipetrain.kernels.accumulate import add_, add_column_sums_
from pipetrain.kernels.matmul import matmul
from pipetrain.operators.dispatch import Operator
from pipetrain.operators.quantized import dense
from pipetrain.runtime.context import Backward
from pipetrain.runtime.quantized import Weight

_PANEL = 1 << 20  # Weights whose gradient is converted at once on a CPU, to stay in its cache.


@Operator
def linear_forward(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    return F.linear(x, dense(weight, x.dtype), bias)


@Operator
def linear_grad_input(grad_output: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return `grad_output @ weight` in `dtype`, which may be more precise."""
    grad_input = torch.mm(grad_output, dense(weight, grad_output.dtype))
    # Calling `to` is slow even when there is nothing to convert.
    return grad_input if grad_input.dtype == dtype else grad_input.to(dtype)


@Operator
def add_grad_weight(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    """Compute `grad_weight += grad_output.T @ x`, where `grad_weight` may be more precise."""
    if grad_weight.dtype == x.dtype:
        grad_weight.addmm_(grad_output.T, x)
    else:
        grad_weight.add_(grad_output.T @ x)


@Operator
def add_grad_bias(grad_bias: Tensor, grad_output: Tensor, backward: Backward) -> None:
    """Compute `grad_bias += grad_output.sum(0)`, at the latest when the pass ends."""
    grad_bias.add_(grad_output.sum(0))


def few_rows_linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return few_rows.linear(x, weight, bias)


def kernel_linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
    matmul(output, x.contiguous(), weight.contiguous(), bias, transpose_right=True)
    return output.to(x.dtype)


def kernel_linear_grad_input(grad_output: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    grad_input = weight.new_empty((grad_output.shape[0], weight.shape[1]), dtype=torch.float32)
    return matmul(grad_input, grad_output.contiguous(), weight.contiguous()).to(dtype)


def kernel_add_grad_weight(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    operands = grad_output.contiguous(), x.contiguous()
    matmul(grad_weight, *operands, transpose_left=True, accumulate=True)


def kernel_add_grad_bias(grad_bias: Tensor, grad_output: Tensor, _: Backward) -> None:
    add_column_sums_(grad_bias, grad_output)


def add_grad_weight_in_panels(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    """Multiply in 16 bits, and add each panel of rows while it is still in the cache."""
    rows = max(1, _PANEL // x.shape[1])
    for panel, columns in zip(grad_weight.split(rows), grad_output.split(rows, 1), strict=True):
        add_(panel, columns.T @ x)
