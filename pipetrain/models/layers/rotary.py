"""Rotary positions (Su et al., 2021), and the scalings that stretch them over longer texts."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

Parameters = Mapping[str, Any]
"""A model's `rope_parameters`, as transformers names them."""


@dataclass(frozen=True)
class Rotary:
    """The angles by which heads of one width are turned. Equal ones share their table."""

    head_dim: int
    parameters: str  # As JSON, which can be hashed.

    @classmethod
    def of(cls, head_dim: int, parameters: Parameters) -> Self:
        return cls(head_dim, json.dumps(parameters, sort_keys=True))

    def frequencies(self) -> tuple[Tensor, float]:
        """Return each pair's angle for one position, and the amplitude of the cosines and sines."""
        parameters, dim = json.loads(self.parameters), self.head_dim
        exponents = torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / dim
        return SCALINGS[parameters["rope_type"]](parameters["rope_theta"] ** -exponents, parameters)

    def at(self, positions: Tensor, limit: int) -> tuple[Tensor, ...]:
        """Return the cosines and the sines, each [N, head_dim / 2], of positions below `limit`."""
        count = max(256, 1 << (limit - 1).bit_length())
        table = _table(self, count, positions.device, torch.get_default_dtype())
        return table.index_select(1, positions).unbind()


@lru_cache(maxsize=64)
def _table(rotary: Rotary, count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the cosines and the sines of the first positions, [2, count, head_dim / 2]."""
    frequencies, amplitude = rotary.frequencies()
    angles = torch.arange(count, device="cpu")[:, None] * frequencies
    return (amplitude * torch.stack([angles.cos(), angles.sin()])).to(dtype).to(device)


def _dynamic(frequencies: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    """Hunyuan's `alpha` raises the base for good. Other changes begin past the last position."""
    dim = 2 * len(frequencies)
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / (dim - 2)
    return frequencies * float(parameters.get("alpha") or 1) ** -exponents, 1.0


def _llama3(frequencies: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    """Slow down the waves that turn only a few times within the original context."""
    turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept), 1.0


def _yarn(frequencies: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    """Do as Llama 3 does, but by a wave's index, and sharpen attention (Peng et al., 2023)."""
    waves, factor = len(frequencies), parameters["factor"]

    def wave_with(turns: float) -> float:
        frequency = 2 * math.pi * turns / parameters["original_max_position_embeddings"]
        return -waves * math.log(frequency, parameters["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = wave_with(parameters.get("beta_fast") or 32)
    last = wave_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * waves - 1)
    indices = torch.arange(waves, dtype=torch.float64, device="cpu")
    slowed = ((indices - first) / (last - first or 0.001)).clamp(0, 1)
    if (amplitude := parameters.get("attention_factor")) is None:
        above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
        amplitude = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    return torch.lerp(frequencies, frequencies / factor, slowed), amplitude


SCALINGS: dict[str, Callable[[Tensor, Parameters], tuple[Tensor, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
"""For each `rope_type`, a function from the plain frequencies to its own and their amplitude."""
