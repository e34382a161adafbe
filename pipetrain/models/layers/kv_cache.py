"""The key-value caches of decoding.

A cache is a table with a row for each token, and is never reordered with the beam. Instead each
hypothesis has a list of its tokens' rows, which all layers share. The host keeps those lists, so
that it never has to ask a GPU which rows are still in use.

The CPU's kernel reads any rows where they lie, up to a length. A GPU's attention wants a sentence's
keys side by side and a mask, and the caches prepare those once for all layers.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.operators import Packed
from pipetrain.operators.decoding import length_mask
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import CACHE_GROWTH_STEPS, Step
from pipetrain.runtime.transfers import to_device


class CacheIndex:
    """The rows of the self-attention caches that each hypothesis attends to, newest first."""

    rows: Tensor
    lengths: Tensor | None
    """How many of its rows each hypothesis sees, in a form that `cached_attention` takes."""

    def __init__(self, lengths: np.ndarray, prefix: int) -> None:
        """The table starts with `prefix` rows for all prompts, and then `lengths` for each."""
        columns, lengths = np.arange(prefix + lengths.max()), lengths[:, None]
        own = prefix + lengths.cumsum(0) - 1 - columns
        self._rows = np.where(columns < lengths, own, prefix + lengths - 1 - columns).clip(min=0)
        self.used = self.capacity = prefix + int(lengths.sum())
        self.surviving_rows: Tensor | None = None
        """If the caches must grow in this step, the rows that they keep."""
        self._step: Step | None = None

    def advance(self, step: Step, like: Tensor) -> None:
        """Give each hypothesis its parent's rows and a new one. Only a step's first call counts."""
        if step is self._step:
            return
        count, rows = len(step.tokens), self._rows[step.choice.parents]
        self._step, self.surviving_rows = step, None
        if self.used + count > self.capacity:  # Most of what a beam has tried has died out by now.
            is_listed = np.zeros(self.used, bool)
            is_listed[rows] = True
            rows = (is_listed.cumsum() - 1)[rows]
            self.surviving_rows = to_device(np.flatnonzero(is_listed), like.device)
            self.used = len(self.surviving_rows)
            self.capacity = self.used + CACHE_GROWTH_STEPS * count
        self._rows = np.column_stack([np.arange(self.used, self.used + count), rows])
        self.used += count
        self.rows, columns = to_device(self._rows, like.device), self._rows.shape[1]
        if like.is_cpu:
            self.lengths = step.positions + 1
        elif step.choice.positions.min() + 1 < columns:
            self.lengths = length_mask(step.positions + 1, columns, like.dtype)
        else:
            self.lengths = None

    def within(self, window: int) -> tuple[Tensor, Tensor | None]:
        """Return `rows` and `lengths` for a layer that sees only so many tokens, or with 0 all."""
        rows, lengths, step = self.rows, self.lengths, self._step
        if not (step and 0 < window < rows.shape[1]):
            return rows, lengths
        if (key := ("window", window)) not in step.shared:
            if lengths is not None:
                is_mask = lengths.is_floating_point()
                lengths = lengths[..., :window] if is_mask else lengths.clamp(max=window)
            step.shared[key] = rows[:, :window].contiguous(), lengths
        return step.shared[key]


class SelfAttentionCache:
    """One layer's keys and values of the prompts, and of the tokens that the search has tried."""

    def __init__(self, context: Context, key_value: Tensor) -> None:
        if CacheIndex not in context.caches:
            context.caches[CacheIndex] = CacheIndex(*context.data.prompt_lengths())
        self.index: CacheIndex = context.caches[CacheIndex]
        self.table = key_value.clone(memory_format=torch.contiguous_format)

    def append(self, step: Step, key_value: Tensor) -> None:
        """Store the keys and values of a step's tokens."""
        index = self.index
        index.advance(step, key_value)
        if (kept := index.surviving_rows) is not None:
            old, self.table = self.table, key_value.new_empty(index.capacity, key_value.shape[1])
            torch.index_select(old, 0, kept, out=self.table[: len(kept)])
        self.table[index.used - len(key_value) : index.used] = key_value


class _Selection(NamedTuple):
    """What every layer's cross-attention needs once the unfinished sentences have changed."""

    rows: Tensor | None
    lengths: Tensor | None
    kept: Tensor | None
    """The sentences of a padded table that stay, unless all do."""


class CrossAttentionCache:
    """One layer's keys and values of the sources, which a sentence's hypotheses share.

    On a GPU the table is padded, [sentences, length, width], and has no `rows`.
    """

    rows: Tensor | None
    lengths: Tensor | None

    def __init__(self, sources: Packed, key_value: Tensor) -> None:
        self.table = key_value if key_value.is_cpu else sources.pad(key_value)
        self._sources = sources
        self._sentences: Tensor | None = None

    def select(self, step: Step) -> None:
        """Make `table`, `rows` and `lengths` those of the sentences that are not finished."""
        if self._sentences is not None and len(self._sentences) == len(step.sentences):
            return
        if _Selection not in step.shared:
            step.shared[_Selection] = self._selection(step.sentences)
        self.rows, self.lengths, kept = step.shared[_Selection]
        self._sentences = step.sentences
        if kept is not None:
            self.table = self.table.index_select(0, kept)

    def _selection(self, sentences: Tensor) -> _Selection:
        sources, table = self._sources, self.table
        if table.is_cpu:
            rows = sources.pad(torch.arange(len(table)))
            return _Selection(rows[sentences], sources.lengths[sentences], None)
        mask, kept = None, None
        if sources.has_padding:
            mask = length_mask(sources.lengths[sentences], sources.max_length, table.dtype)
        if len(sentences) < len(table):
            before = self._sentences
            kept = sentences if before is None else torch.searchsorted(before, sentences)
        return _Selection(None, mask, kept)
