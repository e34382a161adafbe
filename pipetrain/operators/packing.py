"""Sentences whose tokens are packed end to end, and converting them to and from padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Packed:
    """B sentences with N tokens in all. The longest has T."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N], each token's position in its sentence
    padded_index: Tensor  # [N], each token's index among B * T padded ones
    starts: Tensor  # [B], the index of each sentence's first token
    lengths: Tensor  # [B]
    max_length: int  # T
    masked: Tensor | None = None  # [N], true for tokens that no other may attend to

    @property
    def has_padding(self) -> bool:
        return len(self.tokens) < len(self.lengths) * self.max_length

    @cached_property
    def offsets(self) -> Tensor:
        """[B + 1], the starts and then N, in the int32 that fused attention takes."""
        return F.pad(self.starts, (0, 1), value=len(self.tokens)).int()

    @cached_property
    def key_mask(self) -> Tensor | None:
        """[B, 1, 1, T], true for the tokens that may be attended to. None if that is all."""
        if self.masked is not None:
            return self.pad(~self.masked)[:, None, None]
        if not self.has_padding:
            return None
        columns = torch.arange(self.max_length, device=self.lengths.device)
        return columns < self.lengths.view(-1, 1, 1, 1)

    def pad(self, packed: Tensor, fill: int = 0) -> Tensor:
        """Convert [N, ...] to [B, T, ...]."""
        if self.has_padding:
            padded = packed.new_full((len(self.lengths) * self.max_length, *packed.shape[1:]), fill)
            packed = padded.index_copy_(0, self.padded_index, packed)
        return packed.unflatten(0, (-1, self.max_length))

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert [B, T, ...] to [N, ...]."""
        packed = padded.flatten(0, 1)
        return packed.index_select(0, self.padded_index) if self.has_padding else packed


def pack(sentences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the first five fields of `Packed`."""
    lengths = np.array([len(sentence) for sentence in sentences])
    padded_index = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
    positions, starts = padded_index % lengths.max(), lengths.cumsum() - lengths
    return [np.concatenate(sentences), positions, padded_index, starts, lengths]


def as_packed(fields: Sequence[Tensor], max_length: int, masked: Tensor | None) -> Packed:
    """Make a `Packed` of the arrays of `pack`, now on a device."""
    tokens, positions, padded_index, starts, lengths = fields
    return Packed(tokens, positions, padded_index, starts, lengths, max_length, masked)
