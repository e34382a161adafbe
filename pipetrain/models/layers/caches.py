"""The keys and values that a decoder layer keeps from token to token.

torch's attention takes them padded, as `History` and `Memory`. The CPU's kernel looks up rows of a
table, as `Lineage` and `Sources` have them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.runtime.decoding import Step

_BLOCK = 8  # Steps for which a history grows at once.


def remaining(cache: Tensor, step: Step) -> Tensor:
    """The rows of the step's sentences. Only those that fill a finished one's place are copied."""
    if step.moves is not None:
        cache[step.moves[0]] = cache[step.moves[1]]
    return cache[: len(step.tokens) // step.width]


class History:
    """Every token that a sentence's beam has tried, in the order in which they came.

    Hypotheses are not reordered: each attends to its own ancestors through a mask. A beam that
    is too wide for a mask has a row for each hypothesis instead, copied from its parent's.
    """

    def __init__(self) -> None:
        self._kept: Tensor | None = None  # [B, 2, heads, room, d / heads]

    def extend(self, new: Tensor, step: Step) -> Tensor:
        """From [B, 2, heads, K, d / heads] to the same with all S tokens in the place of K."""
        if step.ancestors is None:
            earlier = [] if self._kept is None else [self._kept[step.parents]]
            self._kept = torch.cat([*earlier, new], 3)
            return self._kept
        width, length = step.ancestors.shape[1:]
        kept, used = self._kept, length - width
        if kept is not None:
            remaining(kept[:, :, :, :used], step)
            kept = kept[: len(new)]
        if kept is None or kept.shape[3] < length:
            grown = new.new_empty(*new.shape[:3], used + _BLOCK * width, new.shape[4])
            if kept is not None:
                grown[:, :, :, :used] = kept[:, :, :, :used]
            kept = grown
        kept[:, :, :, used:length] = new
        self._kept = kept
        return kept[:, :, :, :length]


@dataclass
class Memory:
    """The keys and values of B source sentences, which all hypotheses of a sentence share."""

    key: Tensor
    value: Tensor
    mask: Tensor | None

    def follow(self, step: Step) -> None:
        self.key, self.value = remaining(self.key, step), remaining(self.value, step)
        if self.mask is not None:
            self.mask = remaining(self.mask, step)


class Lineage:
    """A table of tokens, and the rows in it of each hypothesis's ancestors."""

    def __init__(self, table: Tensor) -> None:
        self.table, self._used = table[:0].clone(), 0
        self.rows = torch.zeros(0, 0, dtype=torch.long, device=table.device)  # [B * K, T]

    def extend(self, new: Tensor, step: Step) -> None:
        count = len(new)
        rows = self.rows[step.parents] if step.position else self.rows.view(count, 0)
        if self._used + count > len(self.table):
            living, rows = rows.unique(return_inverse=True)  # Most of what a beam tries dies out.
            self._used, before = len(living), self.table
            self.table = new.new_empty(self._used + _BLOCK * count, new.shape[1])
            torch.index_select(before, 0, living, out=self.table[: self._used])
        first, self._used = self._used, self._used + count
        self.table[first : self._used] = new
        self.rows = torch.cat(
            [rows, torch.arange(first, self._used, device=new.device)[:, None]], 1
        )


@dataclass
class Sources:
    table: Tensor
    rows: Tensor  # [B, S]
    lengths: Tensor  # [B]

    def follow(self, step: Step) -> None:
        self.rows, self.lengths = remaining(self.rows, step), remaining(self.lengths, step)
