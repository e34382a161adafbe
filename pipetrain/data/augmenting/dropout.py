"""Applies subword dropout to token ids, through a table of each token's spellings."""

from collections.abc import Collection
from random import Random

import numpy as np

from pipetrain.data.tokenizers.splitters import Splitter

_CHOICE_BITS = 6
_CHOICES = 1 << _CHOICE_BITS


class SpellingTable:
    """Holds 64 draws of each token's spelling, from which each occurrence picks one.

    A token's draws are made when it first occurs, and depend only on the token and the seed.
    """

    def __init__(self, splitter: Splitter, dropout: float, seed: int, fixed: Collection[str]):
        """The tokens in `fixed` are never split."""
        self._splitter, self._dropout, self._seed, self._fixed = splitter, dropout, seed, set(fixed)
        size = len(splitter.tokens)
        # The spellings lie end to end in `_ids`. Spelling number i is token i by itself.
        self._ids, self._starts = np.arange(size), np.arange(size)
        self._lengths = np.ones(size, np.int64)
        self._choices = np.zeros((size, _CHOICES), np.int32)
        self._is_drawn = np.zeros(size, bool)

    def pick(self, ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return a spelling's number for each id. Equal keys give equal picks."""
        if len(new := np.unique(ids[~self._is_drawn[ids]])):
            self._draw(new.tolist())
        return self._choices[ids, _scramble(keys) >> np.uint64(64 - _CHOICE_BITS)]

    def lengths(self, spellings: np.ndarray) -> np.ndarray:
        return self._lengths[spellings]

    def spell(self, spellings: np.ndarray) -> np.ndarray:
        """Return the ids of the spellings, end to end."""
        lengths = self._lengths[spellings]
        shifts = self._starts[spellings] - (lengths.cumsum() - lengths)
        return self._ids[np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def _draw(self, tokens: list[int]) -> None:
        """Fill the rows of these tokens."""
        new: list[tuple[int, ...]] = []
        for token in tokens:
            if self._splitter.tokens[token] in self._fixed:
                self._choices[token] = token
                continue
            random, row = Random(f"{self._seed} {token}"), list[int]()
            counts = self._splitter.spellings(token, self._dropout, _CHOICES, random)
            for spelling, count in counts.items():
                row += [len(self._starts) + len(new)] * count
                new.append(spelling)
            self._choices[token] = row
        lengths = np.array([len(spelling) for spelling in new], np.int64)
        self._starts = np.append(self._starts, len(self._ids) + lengths.cumsum() - lengths)
        self._lengths = np.append(self._lengths, lengths)
        self._ids = np.append(self._ids, np.array([i for ids in new for i in ids], np.int64))
        self._is_drawn[tokens] = True


def _scramble(keys: np.ndarray) -> np.ndarray:
    """Hash 64-bit keys as SplitMix64 does, so that keys which differ little pick independently."""
    bits = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
