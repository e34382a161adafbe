"""Turns a training pair's ids into those that the model is shown."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pipetrain.data.augmenting.case import UPPER_SHARE
from pipetrain.data.augmenting.dropout import SpellingTable
from pipetrain.data.augmenting.pairs import Pair, PairRecaser
from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.prompt_frame import common_start
from pipetrain.schema import DataConfig

DRAWS = 1 << 31
"""A pair's draw is a number below this, and decides all that happens to it. 0 changes nothing."""

_CACHED_PAIRS = 1 << 15

Rows = list[np.ndarray]


class Augmenter:
    """Augments the pairs of a mixture's parts, which share a vocabulary.

    Its methods take three arrays, with each pair's part, line and draw.
    """

    def __init__(
        self, parts: Sequence[Split], tokenizers: Sequence[Tokenizer], data: DataConfig, seed: int
    ) -> None:
        """`tokenizers` has the one that encoded each part."""
        self._parts, self._case_share = parts, data.augment_case
        self._recasers = list(map(PairRecaser, tokenizers)) if data.augment_case else []
        self._recased = lru_cache(_CACHED_PAIRS)(self._recase)
        self._tables = _spelling_tables(tokenizers[0], data.subword_dropout, seed)
        # [part, side, the ids at the start or at the end]
        self._frames = np.array([_frame_lengths(tokenizer) for tokenizer in tokenizers])

    def rows(self, parts: np.ndarray, lines: np.ndarray, draws: np.ndarray) -> list[Rows]:
        """Return the ids of the sources, and those of the targets."""
        sides = self._read(parts, lines, draws)
        for side, table in enumerate(self._tables):
            spellings, sizes = self._pick_spellings(side, sides[side], parts, draws)
            sides[side] = np.split(table.spell(spellings), sizes.cumsum()[:-1])
        return sides

    def sizes(self, parts: np.ndarray, lines: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the lengths of what `rows` returns, as [side, pair]."""
        sides = self._read(parts, lines, draws)
        if not self._tables:
            return np.array([list(map(len, rows)) for rows in sides])
        return np.array([self._pick_spellings(s, sides[s], parts, draws)[1] for s in (0, 1)])

    def changes(self, draws: np.ndarray) -> np.ndarray:
        """Return a mask of the draws that may change a pair."""
        return (draws > 0) & (bool(self._tables) | (draws < self._case_share * DRAWS))

    def _read(self, parts: np.ndarray, lines: np.ndarray, draws: np.ndarray) -> list[Rows]:
        """Return the sources and the targets, in the case that each pair has drawn."""
        sources, targets, limit = [], [], self._case_share * DRAWS
        for part, line, draw in zip(parts.tolist(), lines.tolist(), draws.tolist(), strict=True):
            if 0 < draw < limit:
                source, target = self._recased(part, line, draw < limit * UPPER_SHARE)
            else:
                source, target = self._parts[part].source[line], self._parts[part].target[line]
            sources.append(source)
            targets.append(target)
        return [sources, targets]

    def _recase(self, part: int, line: int, is_upper: bool) -> Pair:
        split, recaser = self._parts[part], self._recasers[part]
        change = recaser.upper if is_upper else recaser.lower
        return change(split.source[line], split.target[line])

    def _pick_spellings(
        self, side: int, rows: Rows, parts: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the spelling of each of the rows' tokens, and the length that each row gets."""
        table, ids = self._tables[side], np.concatenate(rows)
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        starts = sizes.cumsum() - sizes
        positions = np.arange(len(ids)) - np.repeat(starts, sizes)
        head, tail = self._frames[parts, side].T
        stops = np.where(draws > 0, sizes - tail, 0)
        is_text = (positions >= np.repeat(head, sizes)) & (positions < np.repeat(stops, sizes))
        keys = np.repeat(draws.astype(np.int64) << 32, sizes) + 2 * positions + side
        ids[is_text] = table.pick(ids[is_text], keys[is_text])
        return ids, np.add.reduceat(table.lengths(ids), starts)


def _spelling_tables(tokenizer: Tokenizer, dropout: float, seed: int) -> list[SpellingTable]:
    """Return the source's table and the target's, or none without dropout."""
    if not dropout:
        return []
    source, target = tokenizer.splitters()
    assert source
    assert target
    first = SpellingTable(source, dropout, seed, tokenizer.fixed_tokens)
    if source == target:
        return [first, first]
    return [first, SpellingTable(target, dropout, seed, tokenizer.fixed_tokens)]


def _frame_lengths(tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Return, for each side, how many ids before and after the text are a tag, prefix or prompt."""
    source, target = tokenizer.vocabulary.source, tokenizer.vocabulary.target
    head = len(source.before)
    if tokenizer.source_prefix:
        probes = ("the", "der", "a", "1", ".")
        head = len(common_start(tokenizer.encode_source(probe).tolist() for probe in probes))
    return [(head, len(source.after)), (len(target.before), len(target.after))]
