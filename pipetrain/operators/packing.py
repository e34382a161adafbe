"""Sentences whose tokens are packed end to end, and converting them to and from padded rows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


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
