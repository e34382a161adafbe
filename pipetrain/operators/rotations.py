"""Rotary position embeddings (Su et al., 2021)."""

import torch
from torch import Tensor

from pipetrain.operators.dispatch import Operator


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
