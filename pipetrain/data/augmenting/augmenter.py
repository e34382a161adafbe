"""Turns a training pair's ids into those that the model is shown."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pipetrain.data.augmenting.case import UPPER_SHARE, Recaser, can_show_upper
from pipetrain.data.augmenting.dropout import SpellingTable
from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.prompt_frame import common_start
from pipetrain.schema import DataConfig

DRAWS = 1 << 31
"""A pair's draw is a number below this, and decides all that happens to it. 0 changes nothing."""

_CACHED_PAIRS = 1 << 15

Pair = tuple[np.ndarray, np.ndarray]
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


class PairRecaser:
    """Changes the case of pairs of ids. One that cannot be changed safely comes back as it is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Text that Moses has tokenised stays so, since detokenising does not undo it exactly.
        self._tokenizer = tokenizer.without_detokenizing(joins_subwords=True)
        self._vocabulary, self._prefix = tokenizer.vocabulary, tokenizer.source_prefix.strip()
        self._source, self._target = (
            Recaser(lang, tokenizer.fixed_tokens, tokenizer.subword_mark)
            for lang in (tokenizer.source_lang, tokenizer.target_lang)
        )

    def upper(self, source: np.ndarray, target: np.ndarray) -> Pair:
        """Put both sides in capitals."""
        tokenizer, (task, text) = self._tokenizer, self._source_text(source)
        if not can_show_upper(text) or (upper := self._source.upper(text)) == text:
            return source, target
        translation = tokenizer.decode(target)
        if not np.array_equal(tokenizer.encode_target(translation), target):
            return source, target
        new_source = tokenizer.encode_source(task + upper)
        new_target = tokenizer.encode_target(self._target.upper(translation))
        is_spelled = self._is_spelled(new_source, source) and self._is_spelled(new_target, target)
        return (new_source, new_target) if is_spelled else (source, target)

    def lower(self, source: np.ndarray, target: np.ndarray) -> Pair:
        """Put the source in small letters. The target keeps its case, so the model restores it."""
        task, text = self._source_text(source)
        if (lower := self._source.lower(text)) == text:
            return source, target
        new_source = self._tokenizer.encode_source(task + lower)
        return (new_source if self._is_spelled(new_source, source) else source), target

    def _source_text(self, ids: np.ndarray) -> tuple[str, str]:
        """Return a source's own tag or task and its text. Both are empty if they lose anything."""
        line = self._tokenizer.decode_source(ids).removeprefix(self._prefix).lstrip()
        if not np.array_equal(self._tokenizer.encode_source(line), ids):
            return "", ""
        return self._tokenizer.split_prefix(line)

    def _is_spelled(self, new: np.ndarray, old: np.ndarray) -> bool:
        """Return whether the other case brings no unknown token."""
        unknown = self._vocabulary.unknown
        return bool(np.count_nonzero(new == unknown) <= np.count_nonzero(old == unknown))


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
