"""A decoder-only model's chunk: each prompt and its target as one sentence.

The beginning that all prompts have in common is stored and computed once, as a sentence of its own:

    prompts and targets   a b c d > x y      a b e > z
    the layers' rows      a b | c d > x | e >
    their keys            a b | a b c d > x | a b e >
    the labels                        x y         z
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.models.pairs import DevicePairs, Pairs
from pipetrain.objectives.objective import Rows
from pipetrain.operators import Packed, SharedPrefix
from pipetrain.operators.packing import as_packed, pack

_MIN_SHARED = 4  # A shorter beginning saves less than copying its keys costs.


class PrefixKeys(NamedTuple):
    """The keys of sentences that each follow the prefix, and how they are made from the rows."""

    keys: Packed
    layout: SharedPrefix


@dataclass(frozen=True, kw_only=True)
class DevicePromptedPairs(DevicePairs):
    """`source` has all the rows of the layers. `target` only lays out the labels."""

    scored: Tensor  # [labels], the row that predicts each label
    shared_prefix: PrefixKeys | None = field()  # type: ignore[misc]
    own_lengths: np.ndarray  # [B], each pair's rows after the prefix
    max_length: int  # More than any of the positions.

    @property
    def decoder_input(self) -> Packed:
        return self.source

    def target_rows(self, x: Tensor) -> Tensor:
        """Return the rows that predict the labels."""
        return x.index_select(0, self.scored)

    def prompt_lengths(self) -> tuple[np.ndarray, int]:
        return self.own_lengths, self.shared_prefix.layout.length if self.shared_prefix else 0


class PromptedPairs(Pairs):
    """`decoder_tokens` counts the layers' rows, and `source_tokens` those that predict nothing."""

    def __init__(self, prompts: Rows, targets: Rows, views: int = 1) -> None:
        self._prefix = prefix = common_prefix_length(prompts)
        pairs = zip(prompts, targets, strict=True)
        own = [np.concatenate([prompt[prefix:], target[:-1]]) for prompt, target in pairs]
        self._own_lengths = np.array([len(sentence) for sentence in own])
        rows = pack([prompts[0][:prefix], *own] if prefix else own)
        rows[1][prefix:] += prefix
        labels, label_positions, *_, label_counts = target = pack(targets)
        first_scored = prefix + self._own_lengths.cumsum() - label_counts
        scored = np.repeat(first_scored, label_counts) + label_positions

        self.sentences, self.views, self.masked_tokens = len(prompts), views, 0
        self.decoder_tokens, self.target_tokens = len(rows[0]), len(labels)
        self.source_tokens = self.decoder_tokens - self.target_tokens
        self.max_source_length = int(rows[-1].max())
        self.max_target_length = int(label_counts.max())
        self._join([*rows, *target, scored, *(self._key_arrays() if prefix else ())])

    def to(self, device: str | torch.device, non_blocking: bool = False) -> DevicePromptedPairs:
        arrays = self._copy_to(device, non_blocking)
        longest, shared = self._prefix + int(self._own_lengths.max()), None
        if self._prefix:
            layout = SharedPrefix(self._prefix, arrays[11], *arrays[16:])
            shared = PrefixKeys(as_packed(arrays[11:16], longest, None), layout)
        target = as_packed(arrays[5:10], self.max_target_length, None)
        return DevicePromptedPairs(
            source=as_packed(arrays[:5], self.max_source_length, None),
            target=target,
            labels=target.tokens,
            views=self.views,
            comparison=self._comparison_on(device, non_blocking),
            scored=arrays[10],
            shared_prefix=shared,
            own_lengths=self._own_lengths,
            max_length=longest,
        )

    def _key_arrays(self) -> list[np.ndarray]:
        """Return the keys packed, with each one's row as its token, and the rest of the layout."""
        prefix, lengths = np.arange(self._prefix), self._own_lengths
        own = np.split(self._prefix + np.arange(lengths.sum()), lengths.cumsum()[:-1])
        keys = pack([prefix, *(np.concatenate([prefix, rows]) for rows in own)])
        is_copy = keys[0] < self._prefix
        is_copy[: self._prefix] = False
        return [*keys, np.flatnonzero(~is_copy), np.flatnonzero(is_copy)]


def common_prefix_length(prompts: Rows) -> int:
    """Return how many first tokens are worth sharing. Each prompt keeps its last one."""
    if len(prompts) == 1:
        return 0
    most = min(map(len, prompts)) - 1
    beginnings = np.stack([prompt[:most] for prompt in prompts])
    length = int((beginnings == beginnings[0]).all(0).cumprod().sum())
    return length if length >= _MIN_SHARED else 0
