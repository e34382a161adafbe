"""Byte-pair encoding (Sennrich et al., 2016) that goes on from a vocabulary's own pieces.

The trainers of sentencepiece and tokenizers start from characters, and cannot be kept from a pair.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

Pair = tuple[str, str]
Word = tuple[str, ...]
"""A word's pieces."""

MIN_COUNT = 2
"""What occurs less often is not worth a token."""


def merge_pairs(words: Mapping[Word, int], may_join: Callable[[str], bool]) -> Iterator[Pair]:
    """Join the most frequent pair of neighbours and yield it, again and again.

    `words` has each word's count. `may_join` is given a pair's text. Ties go by the alphabet.
    """
    spellings, weights = list(words), list(words.values())
    counts, holders = Counter[Pair](), defaultdict[Pair, set[int]](set)
    for index, word in enumerate(spellings):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            holders[pair].add(index)
    queue, made = sorted((-count, pair) for pair, count in counts.items()), set[str]()
    while queue and -queue[0][0] >= MIN_COUNT:
        priority, best = heapq.heappop(queue)
        if counts[best] < -priority:  # Other merges have taken some of its places.
            heapq.heappush(queue, (-counts[best], best))
            continue
        if (joined := "".join(best)) in made or not may_join(joined):
            continue
        made.add(joined)
        yield best
        new_pairs = set[Pair]()
        for index in holders.pop(best):
            for pair in pairwise(spellings[index]):
                counts[pair] -= weights[index]
            spellings[index] = _join(spellings[index], best)
            for pair in pairwise(spellings[index]):
                counts[pair] += weights[index]
                if joined in pair:
                    holders[pair].add(index)
                    new_pairs.add(pair)
        for pair in new_pairs:
            heapq.heappush(queue, (-counts[pair], pair))


def _join(word: Word, pair: Pair) -> Word:
    """Return the word with the pair joined wherever it stands, from the left."""
    pieces: list[str] = []
    for piece in word:
        if pieces and (pieces[-1], piece) == pair:
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return tuple(pieces)
