"""The products with a quantised matrix. Each dequantises a panel of rows, and drops it again."""

import torch
from torch import Tensor

from pipetrain.operators.dispatch import ALIGNMENT
from pipetrain.operators.products import linear_forward, linear_grad_input
from pipetrain.operators.quantized import dequantize
from pipetrain.runtime.quantized import QuantizedMatrix


def quantized_linear_forward(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    size, step = len(weight), weight.panel_rows
    if step == size:
        return linear_forward(x, dequantize(weight.rows(), x.dtype, transient=True), bias)
    stride = size if x.is_cpu else size + -size % ALIGNMENT
    output = x.new_empty_strided((len(x), size), (stride, 1))
    for start in range(0, size, step):
        rows, part = weight.rows(start, start + step), slice(start, start + step)
        part_bias = None if bias is None else bias[part]
        output[:, part] = linear_forward(x, dequantize(rows, x.dtype, transient=True), part_bias)
    return output


def quantized_linear_grad_input(
    grad_output: Tensor, weight: QuantizedMatrix, dtype: torch.dtype
) -> Tensor:
    size, step = len(weight), weight.panel_rows
    if step == size:
        return linear_grad_input(
            grad_output, dequantize(weight.rows(), grad_output.dtype, transient=True), dtype
        )
    wide = torch.promote_types(dtype, torch.float32)
    total = grad_output.new_zeros(len(grad_output), weight.shape[1], dtype=wide)
    for start in range(0, size, step):
        rows, grad = weight.rows(start, start + step), grad_output[:, start : start + step]
        total += linear_grad_input(grad, dequantize(rows, grad.dtype, transient=True), wide)
    return total.to(dtype)
