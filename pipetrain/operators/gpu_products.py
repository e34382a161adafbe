"""The products of a linear layer on a GPU: with fp32 results, and with aligned shapes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators import products
from pipetrain.operators.dispatch import ALIGNMENT
from pipetrain.runtime.context import Backward

_ROW_ALIGNMENT = 64  # A row of 16-bit numbers then starts on a line of the GPU's cache.


def wide_linear_grad_input(grad_output: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Have the product write fp32, in which it sums anyway."""
    return torch.mm(grad_output, weight, out_dtype=dtype)


def wide_add_grad_weight(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    """Have the product add to the fp32 gradient, with nothing rounded in between."""
    if not x.is_meta:  # A memory estimate has nothing to add, and torch 2.11 would fail at it.
        torch.addmm(grad_weight, grad_output.T, x, out_dtype=grad_weight.dtype, out=grad_weight)


def batched_add_grad_bias(grad_bias: Tensor, grad_output: Tensor, backward: Backward) -> None:
    """Sum in the gradient's precision, and leave the adding to one launch for all biases."""
    backward.add_at_end(grad_bias, grad_output.sum(0, dtype=grad_bias.dtype))


# The fastest kernels need rows of a multiple of 8 numbers, and many a vocabulary is none. These
# forms leave the weight as it is, and give its last few rows a padded product of their own.


def aligned_linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear_forward` into rows that have gaps between them."""
    size, body = len(weight), _body(len(weight))
    output = x.new_empty_strided((len(x), size), (size + -size % _ROW_ALIGNMENT, 1))
    if body and bias is None:
        torch.mm(x, weight[:body].T, out=output[:, :body])
    elif body and bias is not None:
        torch.addmm(bias[:body], x, weight[:body].T, out=output[:, :body])
    tail_bias = None if bias is None else _pad_columns(bias[body:])
    output[:, body:] = F.linear(x, _pad_rows(weight[body:]), tail_bias)[:, : size - body]
    return output


def aligned_linear_grad_input(grad_output: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    grad_body, grad_tail = _split_columns(grad_output)
    body = grad_body.shape[1]
    grad_input = products.linear_grad_input(grad_tail, _pad_rows(weight[body:]), dtype)
    if body:
        grad_input += products.linear_grad_input(grad_body, weight[:body], dtype)
    return grad_input


def aligned_add_grad_weight(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    grad_body, grad_tail = _split_columns(grad_output)
    if body := grad_body.shape[1]:
        products.add_grad_weight(grad_weight[:body], grad_body, x)
    tail = _pad_rows(grad_weight[body:])
    products.add_grad_weight(tail, grad_tail, x)
    grad_weight[body:] = tail[: len(grad_weight) - body]


def _body(size: int) -> int:
    """Return how many of `size` rows or columns are in whole aligned groups."""
    return size - size % ALIGNMENT


def _split_columns(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix's whole groups of columns and the padded rest, both with aligned rows."""
    body = _body(matrix.shape[1])
    if matrix.stride(0) % ALIGNMENT:
        padded = _pad_columns(matrix)
        return padded[:, :body], padded[:, body:]
    return matrix[:, :body], _pad_columns(matrix[:, body:])


def _pad_rows(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, 0, 0, -len(matrix) % ALIGNMENT))


def _pad_columns(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % ALIGNMENT))
