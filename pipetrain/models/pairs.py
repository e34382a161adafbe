"""Sentence pairs as a chunk's data: tokens packed end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pipetrain.objectives.comparison import Comparison
from pipetrain.objectives.objective import Rows
from pipetrain.operators import Packed
from pipetrain.operators.losses import NO_LABEL
from pipetrain.operators.packing import as_packed, pack


@dataclass(frozen=True)
class DevicePairs:
    """A chunk as its blocks see it."""

    source: Packed
    target: Packed
    """The decoder's input: in training, the start token and each target without its last."""
    labels: Tensor  # [N], the token to predict at each target position, or NO_LABEL
    views: int = 1
    """How many times the chunk holds each pair. See `Objective.expand`."""
    comparison: Comparison | None = None
    """Present if the second view has rejected translations."""

    shared_prefix: ClassVar[Any] = None
    """Only a decoder-only model's sentences have a beginning in common."""

    @property
    def decoder_input(self) -> Packed:
        """The tokens that the decoder's layers run on."""
        return self.target

    def prompt_lengths(self) -> tuple[np.ndarray, int]:
        """Return the lengths of `decoder_input` on the host, and that of a shared prefix."""
        prompts = self.target
        if prompts.has_padding:
            return prompts.lengths.cpu().numpy(), 0
        return np.full(len(prompts.lengths), prompts.max_length), 0


class Pairs:
    """All the indices that blocks need, made once on the host and sent to a device in one copy."""

    _indices: np.ndarray | Tensor
    _comparison: Comparison | None = None
    _chosen_tokens = 0

    def __init__(self, sources: Rows, targets: Rows, start: int | None, views: int = 1) -> None:
        """Pack the pairs. Without `start`, the decoder starts from each target's last token."""
        labels, positions, *layout = pack(targets)
        inputs = np.roll(labels, 1)
        inputs[positions == 0] = [target[-1] for target in targets] if start is None else start
        masked = inputs[:0]
        self.masked_tokens = int(np.count_nonzero(labels < 0))
        if self.masked_tokens:  # See `mask_token`.
            masked = inputs < 0
            inputs, skipped = np.where(masked, ~inputs, inputs), masked.cumsum()
            positions = positions - (skipped - skipped[np.arange(len(labels)) - positions])
            labels = np.where(labels < 0, NO_LABEL, labels)
        self._store(pack(sources), [inputs, positions, *layout], masked, labels, views)

    @classmethod
    def from_prompts(cls, sources: Rows, prompts: Sequence[Sequence[int]]) -> "Pairs":
        """Return the data that decoding starts from. A prompt is the decoder's first inputs."""
        pairs, nothing = cls.__new__(cls), np.zeros(0, np.int64)
        pairs._store(pack(sources), pack([np.array(p) for p in prompts]), nothing, nothing, 1)
        return pairs

    @property
    def counted_tokens(self) -> int:
        """The target tokens that a loss is divided by, which are those of the first view."""
        return self._chosen_tokens or (self.target_tokens - self.masked_tokens) // self.views

    def compare(self, chosen: Rows, comparison: Comparison) -> None:
        """Note that the first view has the targets `chosen`, and the second rejected ones."""
        self._comparison, self._chosen_tokens = comparison, count_labels(chosen)

    def pin_memory(self) -> None:
        self._indices = torch.as_tensor(self._indices).pin_memory()

    def to(self, device: str | torch.device, non_blocking: bool = False) -> DevicePairs:
        """Copy the chunk to a device."""
        *sides, masked, labels = self._copy_to(device, non_blocking)
        source = as_packed(sides[:5], self.max_source_length, None)
        target = as_packed(
            sides[5:], self.max_target_length, masked.bool() if len(masked) else None
        )
        return DevicePairs(
            source, target, labels, self.views, self._comparison_on(device, non_blocking)
        )

    def _store(
        self,
        source: list[np.ndarray],
        target: list[np.ndarray],
        masked: np.ndarray,
        labels: np.ndarray,
        views: int,
    ) -> None:
        """Join the arrays into one, and note the sizes that the host needs."""
        self.sentences, self.views = len(source[-1]), views
        self.source_tokens, self.target_tokens = len(source[0]), len(target[0])
        self.max_source_length, self.max_target_length = (
            int(source[-1].max()),
            int(target[-1].max()),
        )
        self._join([*source, *target, masked, labels])

    def _join(self, arrays: list[np.ndarray]) -> None:
        self._sizes = [len(array) for array in arrays]
        self._indices = np.concatenate(arrays, dtype=np.int64)

    def _comparison_on(self, device: str | torch.device, non_blocking: bool) -> Comparison | None:
        return self._comparison and self._comparison.to(device, non_blocking)

    def _copy_to(self, device: str | torch.device, non_blocking: bool) -> Sequence[Tensor]:
        """Return the arrays that were joined, on a device."""
        indices = torch.as_tensor(self._indices).to(device, non_blocking=non_blocking)
        return indices.split_with_sizes(self._sizes)


def mask_token(target: np.ndarray, token: int | None) -> np.ndarray:
    """Mark a token as fairseq treats <pad>: not predicted or attended to, and with no position."""
    return target if token is None else np.where(target == token, ~token, target)


def count_labels(targets: Rows) -> int:
    """Count the tokens that are predicted, which are all but those of `mask_token`."""
    return int(np.count_nonzero(np.concatenate(targets) >= 0))


def even_slices(sources: Rows, targets: Rows, chunks: int) -> list[slice]:
    """Return at most `chunks` slices of the pairs, none empty, with about equally many tokens."""
    count = len(sources)
    chunks = min(chunks, count)
    sizes = np.array([len(s) + len(t) for s, t in zip(sources, targets, strict=True)])
    middles = sizes.cumsum() - sizes / 2
    cuts = [0]
    for chunk in range(1, chunks):
        even = int(middles.searchsorted(sizes.sum() * chunk / chunks))
        cuts.append(min(max(even, cuts[-1] + 1), count - (chunks - chunk)))
    return [slice(start, stop) for start, stop in pairwise([*cuts, count])]
