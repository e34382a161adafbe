"""Sentence pairs as a chunk's data: tokens packed end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.objectives.objective import NO_LABEL


@dataclass(frozen=True)
class Packed:
    """Sentences of N tokens in all, and how to lay them out as B rows of width T."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N], each token's place in its sentence
    slots: Tensor  # [N], each token's place among the B * T
    rows: Tensor  # [B * T], the token in each slot; padding repeats token 0
    lengths: Tensor  # [B]
    width: int
    mask: Tensor | None  # [B, 1, 1, T], true for tokens; None when there is no padding
    hidden: Tensor | None = None  # [N], true for a target's tokens that `hide` has marked
    derived: dict[Any, Any] = field(default_factory=dict, compare=False)
    """What one layer has worked out from these, for the others."""

    def unpad(self, padded: Tensor) -> Tensor:
        """[B, T, d] to [N, d]."""
        flat = padded.reshape(len(self.rows), -1)
        return flat if self.mask is None else flat.index_select(0, self.slots)


@dataclass(frozen=True)
class DevicePairs:
    source: Packed
    target: Packed
    """The decoder's input: the start token, and each target sentence without its last."""
    labels: Tensor  # [N], the token to predict at each target position, or NO_LABEL
    views: int = 1
    """How many times it holds each pair. See `Objective.expand`."""


class Pairs:
    """All the indices that blocks need, made once on the host and sent to a device in one copy."""

    def __init__(
        self,
        sources: Sequence[np.ndarray],
        targets: Sequence[np.ndarray],
        start: int,
        views: int = 1,
    ) -> None:
        source, target = _pack(sources), _pack(targets)
        labels, positions, *_ = target
        self.hidden_tokens = int(np.count_nonzero(labels < 0))
        target[0] = np.roll(labels, 1)
        target[0][positions == 0] = start
        hidden: np.ndarray = np.zeros(0, bool)
        if self.hidden_tokens:
            hidden = target[0] < 0
            target[0] = np.where(hidden, ~target[0], target[0])
            before = hidden.cumsum()
            target[1] = positions - (before - before[np.arange(len(labels)) - positions])
            labels = np.where(labels < 0, NO_LABEL, labels)
        parts = [*source, *target, hidden, labels]
        self.sentences, self.views = len(sources), views
        self.source_tokens, self.target_tokens = len(source[0]), len(labels)
        self._sizes = [len(part) for part in parts]
        self._indices: np.ndarray | Tensor = np.concatenate(parts, dtype=np.int64)

    def pin_memory(self) -> None:
        self._indices = torch.as_tensor(self._indices).pin_memory()

    def to(self, device: str | torch.device, non_blocking: bool = False) -> DevicePairs:
        indices = torch.as_tensor(self._indices).to(device, non_blocking=non_blocking)
        parts = indices.split(self._sizes)
        return DevicePairs(_unpack(*parts[:5]), _unpack(*parts[5:11]), parts[11], self.views)


def hide(target: np.ndarray, token: int | None) -> np.ndarray:
    """Marks a token as fairseq treats <pad>: it is not predicted, and takes up no position."""
    return target if token is None else np.where(target == token, ~token, target)


def even_runs(
    sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], chunks: int
) -> list[slice]:
    """At most `chunks` runs of sentences, none empty, with about the same number of tokens."""
    count = len(sources)
    chunks = min(chunks, count)
    sizes = np.array([len(s) + len(t) for s, t in zip(sources, targets, strict=True)])
    middles = sizes.cumsum() - sizes / 2
    cuts = [0]
    for chunk in range(1, chunks):
        even = int(middles.searchsorted(sizes.sum() * chunk / chunks))
        cuts.append(min(max(even, cuts[-1] + 1), count - (chunks - chunk)))
    return [slice(a, b) for a, b in pairwise([*cuts, count])]


def _pack(sentences: Sequence[np.ndarray]) -> list[np.ndarray]:
    lengths = np.array([len(sentence) for sentence in sentences])
    filled = np.arange(lengths.max()) < lengths[:, None]
    slots = np.flatnonzero(filled)
    rows = np.zeros(filled.size, dtype=np.int64)
    rows[slots] = np.arange(len(slots))
    return [np.concatenate(sentences), slots % filled.shape[1], slots, rows, lengths]


def _unpack(
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    rows: Tensor,
    lengths: Tensor,
    hidden: Tensor | None = None,
) -> Packed:
    width = len(rows) // len(lengths)
    mask = None
    if len(rows) > len(tokens):
        mask = torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)
    hidden = hidden.bool() if hidden is not None and len(hidden) else None
    return Packed(tokens, positions, slots, rows, lengths, width, mask, hidden)
