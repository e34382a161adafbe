"""The ways in which a model is told where a token stands."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from pipetrain.models.layers.options import Stack


def sinusoids(stack: Stack, count: int) -> Tensor:
    """[count, width]: sines, then cosines."""
    half, places = stack.width // 2, torch.arange(count)[:, None] + stack.first_position
    if stack.positions == "marian":
        angles = places / 1e4 ** (torch.arange(half, dtype=torch.float64) / half)
    else:
        angles = places * torch.exp(torch.arange(half).float() * -(math.log(1e4) / (half - 1)))
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()


def relative_buckets(stack: Stack, distances: Tensor) -> Tensor:
    """The row of T5's table for each distance, which is a key's position less its query's."""
    limit = stack.max_distance
    return _buckets(stack.buckets, limit, stack.is_decoder, distances.device)[
        distances.clamp(-limit, limit) + limit
    ]


@lru_cache(maxsize=32)
def _buckets(count: int, limit: int, backwards: bool, device: torch.device) -> Tensor:
    """Half of a direction's buckets hold one distance each, and the rest grow geometrically."""
    distances = torch.arange(-limit, limit + 1)
    count = count if backwards else count // 2
    size = (-distances).clamp(min=0) if backwards else distances.abs()
    exact = count // 2
    growth = (size.clamp(min=1) / exact).float().log() / math.log(limit / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(size < exact, size, far)
    return (buckets if backwards else buckets + count * (distances > 0)).to(device)
