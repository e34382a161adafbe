"""What a batch takes on a GPU while it is decoded, and how large a batch fits there."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from pipetrain.inference.probabilities import rows_at_once
from pipetrain.models.family import Family
from pipetrain.runtime.decoding import CACHE_GROWTH_STEPS
from pipetrain.runtime.footprint import Footprint

_LOGIT_BYTES = 16  # A slice's logits, two copies in fp32, and what is left of the slice before.
_CACHE_SHARE = 2 / 3  # Of the free memory. The rest is for encoding, and then for the steps' work.


class Room(NamedTuple):
    """The most that one batch may have."""

    hypotheses: int
    tokens: float
    """Cached tokens: those of the sources, and those that the hypotheses have."""
    source_tokens: float


@dataclass(frozen=True)
class LaneMemory:
    """Upper bounds for one lane, in bytes. A beam's hypotheses are taken to share no tokens."""

    footprint: Footprint
    vocab: int
    in_flight: int
    readers: int = 1
    """The hypotheses that each gather a cached token, as a whole beam does its prompt's."""

    @staticmethod
    def of(footprint: Footprint, family: Family, in_flight: int, beam: int) -> "LaneMemory":
        vocab = family.vocabulary.target.size
        return LaneMemory(footprint, vocab, in_flight, 1 if family.has_encoder else beam)

    def caches(self, hypotheses: int, tokens: float) -> float:
        """Return the bytes of all batches' caches, with the room into which they grow."""
        rows = tokens + CACHE_GROWTH_STEPS * hypotheses
        return self.in_flight * self.footprint.cached * rows

    def logits(self, hypotheses: int) -> int:
        """Return the bytes that the search takes to choose the next tokens."""
        rows = min(hypotheses, rows_at_once(self.vocab, "cuda"))
        return _LOGIT_BYTES * self.footprint.outputs * rows * self.vocab

    def peak(self, hypotheses: int, tokens: int, source_tokens: int) -> float:
        """Return the most bytes, beside the weights, while such batches are decoded."""
        footprint, caches = self.footprint, self.caches(hypotheses, tokens)
        others = caches - caches / self.in_flight
        encoding = others + source_tokens * (footprint.cached + footprint.encoding)
        work = max(self.logits(hypotheses), tokens * self.readers * footprint.gathered)
        return max(encoding, caches + hypotheses * footprint.stepping + work)

    def room(self, free: float, most_hypotheses: int) -> Room:
        """Return limits within which every batch fits in `free` bytes."""
        footprint, for_caches = self.footprint, _CACHE_SHARE * max(free, 0)
        for_work = (1 - _CACHE_SHARE) * max(free, 0)

        def step_bytes(hypotheses: int) -> float:
            growth = self.caches(hypotheses, 0)
            return growth + hypotheses * footprint.stepping + self.logits(hypotheses)

        per_token = self.caches(0, 1) + self.readers * footprint.gathered
        return Room(
            bisect_right(range(1, most_hypotheses + 1), for_work, key=step_bytes),
            for_caches / per_token if per_token else math.inf,
            for_work / footprint.encoding if footprint.encoding else math.inf,
        )
