"""Finds the shorter tokens that spell a token, as BPE-dropout (Provilkov et al., 2020) draws them.

A token is split within its own borders, so its spellings do not depend on the text around it.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from pipetrain.data.tokenizers.pieces import parse_model
from pipetrain.data.tokenizers.segmenter import Segmenter, load_merges

Symbols = tuple[str, ...]

_TAG_OR_BYTE = re.compile(r"\u2581?(<.+>|>>.+<<)")
_CONTINUES, _WORD_END = "@@", "</w>"


@dataclass
class Splitter(ABC):
    """Draws the spellings of one side's tokens."""

    tokens: Sequence[str | None]
    """The token of each id."""

    def __post_init__(self) -> None:
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    def spellings(
        self, index: int, dropout: float, draws: int, random: Random
    ) -> Counter[tuple[int, ...]]:
        """Count how many of the draws give each spelling of the token with this id."""
        token, counts = self.tokens[index], Counter[tuple[int, ...]]()
        if not token or _TAG_OR_BYTE.fullmatch(token):
            return Counter({(index,): draws})
        for pieces, count in self._draw(token, dropout, draws, random).items():
            is_usable = len(pieces) > 1 and all(piece in self._ids for piece in pieces)
            counts[tuple(map(self._ids.__getitem__, pieces)) if is_usable else (index,)] += count
        return counts

    @abstractmethod
    def _draw(self, token: str, dropout: float, draws: int, random: Random) -> Counter[Symbols]:
        """Count the drawn spellings, whether or not the vocabulary has their pieces."""


@dataclass
class MergeSplitter(Splitter):
    """BPE with a list of merges. Each step drops merges afresh, as in the paper."""

    ranks: Mapping[Any, float]
    """The lowest rank is merged first."""

    retries = True

    def _rank(self, left: str, right: str) -> float | None:
        return self.ranks.get((left, right))

    def _draw(self, token: str, dropout: float, draws: int, random: Random) -> Counter[Symbols]:
        if self._merge(tuple(token), 0, 1, random) != {(token,): 1}:  # Merges do not make it.
            return Counter({(token,): draws})
        return self._merge(tuple(token), dropout, draws, random)

    def _merge(
        self, letters: Symbols, dropout: float, draws: int, random: Random
    ) -> Counter[Symbols]:
        """Merge the letters `draws` times. Draws that have fared alike take their steps as one."""
        finished = Counter[Symbols]()
        states: dict[tuple[Symbols, frozenset], int] = {(letters, frozenset()): draws}
        while states:
            following: dict[tuple[Symbols, frozenset], int] = {}
            for (symbols, dropped), count in states.items():
                for _, at, merge in sorted(self._candidates(symbols, dropped)):
                    skipping = _share_of(count, dropout, random)
                    if skipping < count:
                        merged = (*symbols[:at], symbols[at] + symbols[at + 1], *symbols[at + 2 :])
                        state = merged, dropped
                        following[state] = following.get(state, 0) + count - skipping
                    if not (count := skipping):
                        break
                    if not self.retries:
                        dropped |= {merge}
                else:
                    finished[symbols] += count
            states = following
        return finished

    def _candidates(self, symbols: Symbols, dropped: frozenset) -> Iterator[tuple[float, int, Any]]:
        """Yield each possible merge's rank, its index, and a name that outlasts other merges."""
        offset = 0
        for at in range(len(symbols) - 1):
            left, right = symbols[at], symbols[at + 1]
            rank = self._rank(left, right)
            if rank is not None and (merge := (offset, left, right)) not in dropped:
                yield rank, at, merge
            offset += len(left)


class SentencepieceSplitter(MergeSplitter):
    """sentencepiece's BPE, which ranks the merged pieces and never retries a dropped merge."""

    retries = False

    def _rank(self, left: str, right: str) -> float | None:
        return self.ranks.get(left + right)


@dataclass
class SubwordNmtSplitter(MergeSplitter):
    """subword-nmt's BPE, whose merges mark a word's end and whose tokens mark all else."""

    end_is_letter: bool
    """Whether the end of a word is merged as a letter is, as in version 0.1."""

    def _draw(self, token: str, dropout: float, draws: int, random: Random) -> Counter[Symbols]:
        text = token.removesuffix(_CONTINUES) or token
        letters, mark = tuple(text), token[len(text) :]
        if not mark and self.end_is_letter:
            letters = (*letters, _WORD_END)
        elif not mark:
            letters = (*letters[:-1], letters[-1] + _WORD_END)

        def as_tokens(symbols: Symbols) -> Symbols:
            *first, last = filter(None, (symbol.removesuffix(_WORD_END) for symbol in symbols))
            return (*(symbol + _CONTINUES for symbol in first), last + mark)

        if list(map(as_tokens, self._merge(letters, 0, 1, random))) != [(token,)]:
            return Counter({(token,): draws})
        counts = Counter[Symbols]()
        for symbols, count in self._merge(letters, dropout, draws, random).items():
            counts[as_tokens(symbols)] += count
        return counts


@dataclass
class UnigramSplitter(Splitter):
    """A unigram model. A dropped piece gives way to its best spelling, whose parts may drop."""

    scores: Mapping[str, float]

    def _draw(self, token: str, dropout: float, draws: int, random: Random) -> Counter[Symbols]:
        finished = Counter[Symbols]()
        states: list[tuple[Symbols, Symbols, int]] = [((), (token,), draws)]
        while states:
            kept, undecided, count = states.pop()
            if not undecided:
                finished[kept] += count
                continue
            piece, rest = undecided[0], undecided[1:]
            skipping = _share_of(count, dropout, random)
            if skipping and (parts := self._best_parts(piece)):
                states.append((kept, parts + rest, skipping))
                count -= skipping
            if count:
                states.append(((*kept, piece), rest, count))
        return finished

    def _best_parts(self, piece: str) -> Symbols:
        """Return the likeliest spelling in shorter pieces, or nothing if there is none."""
        if piece not in self.scores:
            return ()
        best: list[tuple[float, Symbols]] = [(0.0, ())]
        for stop in range(1, len(piece) + 1):
            choices = (
                (score + self.scores[part], (*parts, part))
                for start, (score, parts) in enumerate(best)
                if (part := piece[start:stop]) != piece and part in self.scores
            )
            best.append(max(choices, default=(-math.inf, ())))
        return best[-1][1] if best[-1][0] > -math.inf else ()


def segmenter_splitter(segmenter: Segmenter, tokens: Sequence[str]) -> Splitter | None:
    """Return the splitter for a dictionary of pipetrain's, or None if it has no subword model."""
    if segmenter.bpe == "sentencepiece":
        return sentencepiece_splitter(segmenter.model, tokens)
    if segmenter.bpe == "subword_nmt":
        merges = load_merges(segmenter.model)
        return SubwordNmtSplitter(tokens, merges.bpe_codes, merges.version == (0, 1))
    return None


def sentencepiece_splitter(model: bytes, tokens: Sequence[str | None]) -> Splitter | None:
    """Return the splitter for a sentencepiece model, or None for one of words or characters."""
    parsed = parse_model(model)
    trainer = parsed.trainer_spec
    if trainer.model_type == trainer.BPE:  # It merges through pieces that it never writes, too.
        ranks = {p.piece: -p.score for p in parsed.pieces if p.type in (p.NORMAL, p.UNUSED)}
        return SentencepieceSplitter(tokens, ranks)
    if trainer.model_type == trainer.UNIGRAM:
        known = set(tokens)
        pieces = (p for p in parsed.pieces if p.type == p.NORMAL and p.piece in known)
        return UnigramSplitter(tokens, {p.piece: p.score for p in pieces})
    return None


def _share_of(count: int, share: float, random: Random) -> int:
    """Return a share of the count, rounded at random so that its mean is exact."""
    return int(count * share + random.random())
