"""Rotary position embeddings (Su et al., 2021)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipetrain.kernels import rotary as kernel
from pipetrain.operators.dispatch import FastFunction, Operator


@Operator
def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Rotate the first `heads` heads of each row, and pass its other columns through.

    `cos` and `sin` are [N, head_dim / 2]. Column i of a head is paired with i + head_dim / 2.
    """
    half = cos.shape[1]
    rotated, values = qkv.tensor_split([heads * 2 * half], 1)
    first, second = rotated.unflatten(1, (heads, 2, half)).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], 2)
    return torch.cat([rotated.flatten(1).to(qkv.dtype), values], 1)


def kernel_rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    return _Rotation.run(qkv, kernel.rotate, (cos, sin, heads))


def four_pass_rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    return _Rotation.run(qkv, _rotate_into_place, (cos, sin, heads))


class _Rotation(FastFunction):
    """Keeps only the angles, since the gradient is rotated back by them."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotate: Callable[..., Tensor], arguments: tuple) -> Tensor:
        ctx.rotate, ctx.arguments = rotate, arguments
        return rotate(qkv, *arguments, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rotate(grad_output, *ctx.arguments, -1.0), None, None


def _rotate_into_place(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, direction: float
) -> Tensor:
    """Rotate by the angles times `direction`. Each product is written where the result needs it."""
    (rows, half), output = cos.shape, qkv.new_empty(qkv.shape)
    sizes = [heads * 2 * half, qkv.shape[1] - heads * 2 * half]
    (source, values), (target, room) = (x.split_with_sizes(sizes, 1) for x in (qkv, output))
    room.copy_(values)
    source, target = source.view(rows, heads, 2, half), target.view(rows, heads, 2, half)
    torch.mul(source, cos.view(rows, 1, 1, half), out=target)
    (first, second), (new_first, new_second), sin = source.unbind(2), target.unbind(2), sin[:, None]
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return output
