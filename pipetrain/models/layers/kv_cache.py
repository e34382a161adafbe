"""The key-value caches of decoding.

A cache is a table with a row for each token, and is never reordered with the beam. Instead each
hypothesis has a list of its tokens' rows, which all layers share.
"""

import torch
from torch import Tensor

from pipetrain.operators import Packed
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step

_GROWTH_STEPS = 8  # A full cache gets room for so many more steps.


class CacheIndex:
    """The rows of the self-attention caches that each hypothesis attends to, newest first."""

    def __init__(self, prompts: Packed) -> None:
        columns = torch.arange(prompts.max_length, device=prompts.lengths.device)
        self.rows = ((prompts.starts + prompts.lengths - 1)[:, None] - columns).clamp_(min=0)
        self.lengths = prompts.lengths
        self.used = self.capacity = len(prompts.tokens)
        self.surviving_rows: Tensor | None = None
        """If the caches must grow in this step, the rows that they keep."""
        self._step: Step | None = None

    def advance(self, step: Step) -> None:
        """Give each hypothesis its parent's rows and a new one. Only a step's first call counts."""
        if step is self._step:
            return
        count, rows = len(step.tokens), self.rows[step.parents]
        self._step, self.surviving_rows = step, None
        if self.used + count > self.capacity:  # Most of what a beam has tried has died out by now.
            self.surviving_rows, rows = rows.unique(return_inverse=True)
            self.used = len(self.surviving_rows)
            self.capacity = self.used + _GROWTH_STEPS * count
        new_rows = torch.arange(self.used, self.used + count, device=rows.device)
        self.rows, self.lengths = torch.cat([new_rows[:, None], rows], 1), step.positions + 1
        self.used += count


class SelfAttentionCache:
    """One layer's keys and values of the prompts, and of the tokens that the search has tried."""

    def __init__(self, context: Context, key_value: Tensor) -> None:
        if CacheIndex not in context.caches:
            context.caches[CacheIndex] = CacheIndex(context.data.target)
        self.index: CacheIndex = context.caches[CacheIndex]
        self.table = key_value.clone(memory_format=torch.contiguous_format)

    def append(self, step: Step, key_value: Tensor) -> None:
        """Store the keys and values of a step's tokens."""
        index = self.index
        index.advance(step)
        if (kept := index.surviving_rows) is not None:
            old, self.table = self.table, key_value.new_empty(index.capacity, key_value.shape[1])
            torch.index_select(old, 0, kept, out=self.table[: len(kept)])
        self.table[index.used - len(key_value) : index.used] = key_value


class CrossAttentionCache:
    """One layer's keys and values of the sources, which a sentence's hypotheses share."""

    def __init__(self, sources: Packed, key_value: Tensor) -> None:
        self.table = key_value
        self._all_rows = sources.pad(torch.arange(len(key_value), device=key_value.device))
        self._all_lengths = sources.lengths
        self.rows, self.lengths = self._all_rows, self._all_lengths

    def select(self, step: Step) -> None:
        """Make `rows` and `lengths` those of the sentences that are not finished."""
        if len(step.sentences) < len(self.lengths):
            self.rows, self.lengths = (
                self._all_rows[step.sentences],
                self._all_lengths[step.sentences],
            )
