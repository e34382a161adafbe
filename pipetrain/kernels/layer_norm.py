"""LayerNorm, forwards and backwards. Without a bias it is RMSNorm, which leaves the mean in."""

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import fma, reduce_vector, sqrt
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, when


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Return the normalised rows, and each row's mean and reciprocal standard deviation."""
    rows, width = x.shape
    assert weight.shape == (width,) and (bias is None or bias.shape == (width,))
    output, stats = torch.empty_like(x), torch.empty(rows, 2, dtype=torch.float32)
    _forward(task_count(rows * width, rows), x, weight, bias, output, stats, rows, width, eps)
    return output, stats


def backward(
    grad_output: Tensor,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    subtracts_mean: bool,
) -> Tensor:
    """Return the gradient of x, and add to `grad_weight` and `grad_bias`."""
    rows, width = x.shape
    tasks, grad_x = task_count(rows * width, rows), torch.empty_like(x)
    partial_sums = torch.empty(tasks, 2, width, dtype=torch.float32)
    inputs = grad_output.contiguous(), x, stats, weight
    outputs = grad_x, grad_weight, grad_bias, partial_sums
    _backward(tasks, *inputs, *outputs, rows, width, subtracts_mean=subtracts_mean)
    return grad_x


@Kernel
def _forward(
    task: KernelTask,
    x: Array,
    weight: Array,
    bias: Array | None,
    output: Array,
    stats: Array,
    rows: Value,
    width: Value,
    eps: Value,
) -> None:
    for row in loop(*task.range_of(rows)):
        row_stats = normalize_row(output + row * width, x + row * width, width, weight, bias, eps)
        stats[2 * row], stats[2 * row + 1] = row_stats


def normalize_row(
    output: Array, x: Array, width: Value, weight: Array, bias: Array | None, eps: Value
) -> tuple[Value, Value]:
    """Write a row's norm, and return its mean and reciprocal standard deviation."""
    count = width.cast("float", "sitofp")
    sums, squares = Variable(0.0, VECTOR_WIDTH), Variable(0.0, VECTOR_WIDTH)
    if bias:
        for index in vector_loop(width):
            sums.value += x[index]
    mean = reduce_vector(sums.value) / count
    for index in vector_loop(width):
        deviation = index.fill_masked(x[index] - mean, 0.0)
        squares.value = fma(deviation, deviation, squares.value)
    rstd = 1 / sqrt(reduce_vector(squares.value) / count + eps)
    for index in vector_loop(width):
        output[index] = fma((x[index] - mean) * rstd, weight[index], bias[index] if bias else 0)
    return mean, rstd


@Kernel
def _backward(
    task: KernelTask,
    grad_output: Array,
    x: Array,
    stats: Array,
    weight: Array,
    grad_x: Array,
    grad_weight: Array | None,
    grad_bias: Array | None,
    partial_sums: Array,
    rows: Value,
    width: Value,
    subtracts_mean: bool,
) -> None:
    count, weight_sums = width.cast("float", "sitofp"), partial_sums + 2 * width * task.number
    bias_sums = weight_sums + width
    for index in vector_loop(2 * width):
        weight_sums[index] = 0.0
    for row in loop(*task.range_of(rows)):
        x_row, grad_row, grad_x_row = (array + row * width for array in (x, grad_output, grad_x))
        mean, rstd = stats[2 * row], stats[2 * row + 1]
        grad_sum, grad_dot_normed = Variable(0.0, VECTOR_WIDTH), Variable(0.0, VECTOR_WIDTH)
        for index in vector_loop(width):
            grad, normed = grad_row[index], (x_row[index] - mean) * rstd
            weight_sums[index] = fma(grad, normed, weight_sums[index])
            bias_sums[index] += grad
            grad *= weight[index]
            grad_sum.value += grad
            grad_dot_normed.value = fma(grad, normed, grad_dot_normed.value)
        via_mean = reduce_vector(grad_sum.value) / count if subtracts_mean else 0.0
        via_variance = reduce_vector(grad_dot_normed.value) / count * rstd
        for index in vector_loop(width):
            grad = grad_row[index] * weight[index] - via_mean
            grad_x_row[index] = (grad - (x_row[index] - mean) * via_variance) * rstd
    with when(task.finishes_last()):
        for which, total in enumerate([grad_weight, grad_bias]):
            if total is None:
                continue
            for other_task in loop(0, task.count):
                for index in vector_loop(width):
                    total[index] += (partial_sums + (2 * other_task + which) * width)[index]
