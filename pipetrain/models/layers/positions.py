"""Positional encodings: sinusoids, and T5's buckets of relative distances."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from pipetrain.models.layers.stack import Stack


def sinusoids(stack: Stack, count: int) -> Tensor:
    """Return the encodings of the first `count` positions, each as sines and then cosines."""
    half, positions = stack.embed_dim // 2, torch.arange(count)[:, None] + stack.first_position
    if stack.positions == "marian":
        angles = positions / 1e4 ** (torch.arange(half, dtype=torch.float64) / half)
    else:
        angles = positions * torch.exp(torch.arange(half).float() * -(math.log(1e4) / (half - 1)))
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()


def relative_buckets(stack: Stack, distances: Tensor) -> Tensor:
    """Return the row of T5's table for each distance, a key's position less its query's."""
    limit = stack.relative_max_distance
    table = _bucket_table(stack.relative_buckets, limit, stack.is_decoder, distances.device)
    return table[distances.clamp(-limit, limit) + limit]


@lru_cache(maxsize=32)
def _bucket_table(count: int, limit: int, is_causal: bool, device: torch.device) -> Tensor:
    """Return the bucket of each distance from -limit to limit.

    Half of a direction's buckets hold one distance each, and the rest grow geometrically.
    """
    distances = torch.arange(-limit, limit + 1)
    count = count if is_causal else count // 2
    size = (-distances).clamp(min=0) if is_causal else distances.abs()
    exact = count // 2
    growth = (size.clamp(min=1) / exact).float().log() / math.log(limit / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(size < exact, size, far)
    return (buckets if is_causal else buckets + count * (distances > 0)).to(device)
