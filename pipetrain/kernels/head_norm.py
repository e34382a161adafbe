"""RMSNorm of each query head and key head. The backward pass needs only the inputs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, unrolled_vectors, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import fma, reduce_vector, sqrt
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, loop, where


def forward(qkv: Tensor, weights: Tensor, heads: int, key_heads: int, eps: float) -> Tensor:
    """Return the output of `operators.head_norm`, whose two weights are the rows of `weights`."""
    (rows, width), dim = qkv.shape, weights.shape[1]
    assert (heads + key_heads) * dim <= width
    output, sizes = qkv.new_empty(rows, width), (rows, width, heads, key_heads)
    _forward(
        task_count(rows * width, rows), output, qkv.contiguous(), weights, eps, *sizes, dim=dim
    )
    return output


def backward(
    grad_output: Tensor, qkv: Tensor, weights: Tensor, heads: int, key_heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `qkv` and of `weights`."""
    (rows, width), dim = qkv.shape, weights.shape[1]
    tasks, grad_qkv = task_count(rows * width, rows), qkv.new_empty(rows, width)
    partial_sums = torch.zeros(tasks, 2, dim, dtype=torch.float32)
    inputs = grad_output.contiguous(), qkv.contiguous(), weights, eps
    _backward(tasks, grad_qkv, partial_sums, *inputs, rows, width, heads, key_heads, dim=dim)
    return grad_qkv, partial_sums.sum(0)


def _heads(
    task: KernelTask, target: Array, source: Array, sizes: Sequence[Value], dim: int
) -> Iterator[tuple[Value, Value]]:
    """Loop over the offsets of each head and of its weight. The other columns are copied."""
    rows, width, heads, key_heads = sizes
    normed = (heads + key_heads) * dim
    for row in loop(*task.range_of(rows)):
        for head in loop(0, heads + key_heads):
            yield row * width + head * dim, where(head < heads, 0, dim)
        values = row * width + normed
        for index in vector_loop(width - normed):
            (target + values)[index] = (source + values)[index]


def _reciprocal_rms(head: Array, eps: Value, dim: int) -> Value:
    squares = Variable(0.0, VECTOR_WIDTH)
    for index in unrolled_vectors(dim):
        squares.value = fma(head[index], head[index], squares.value)
    return 1 / sqrt(reduce_vector(squares.value) / dim + eps)


@Kernel
def _forward(
    task: KernelTask, output: Array, qkv: Array, weights: Array, eps: Value, *sizes: Value, dim: int
) -> None:
    for start, weight_start in _heads(task, output, qkv, sizes, dim):
        head, weight = qkv + start, weights + weight_start
        factor = _reciprocal_rms(head, eps, dim)
        for index in unrolled_vectors(dim):
            (output + start)[index] = head[index] * factor * weight[index]


@Kernel
def _backward(
    task: KernelTask,
    grad_qkv: Array,
    partial_sums: Array,
    grad_output: Array,
    qkv: Array,
    weights: Array,
    eps: Value,
    *sizes: Value,
    dim: int,
) -> None:
    for start, weight_start in _heads(task, grad_qkv, grad_output, sizes, dim):
        head, grad, weight = qkv + start, grad_output + start, weights + weight_start
        weight_sums = partial_sums + task.number * (2 * dim) + weight_start
        factor, grad_dot_normed = _reciprocal_rms(head, eps, dim), Variable(0.0, VECTOR_WIDTH)
        for index in unrolled_vectors(dim):
            grad_weight = grad[index] * head[index] * factor
            weight_sums[index] += grad_weight
            grad_dot_normed.value = fma(grad_weight, weight[index], grad_dot_normed.value)
        via_variance = reduce_vector(grad_dot_normed.value) / dim * factor
        for index in unrolled_vectors(dim):
            grad_normed = grad[index] * weight[index]
            (grad_qkv + start)[index] = (grad_normed - head[index] * via_variance) * factor
