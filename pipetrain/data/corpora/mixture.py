"""Which pairs of which splits make up an epoch. It follows from the seed and the epoch alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from pipetrain.data.corpora.split import Split


class Mixture(Protocol):
    @property
    def parts(self) -> Sequence[Split]: ...

    def turn(self, epoch: int) -> int:
        """Epochs of the same turn have the same pairs."""

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        """Of each part, with repeats. `usable` has a mask for each; others may be among them."""


@dataclass(frozen=True)
class Shards:
    """Whole splits, joined as fairseq joins them."""

    parts: Sequence[Split]
    repeats: Sequence[Sequence[int]] = ((1,),)
    """For each turn, how often it has each part."""

    def turn(self, epoch: int) -> int:
        return (epoch - 1) % len(self.repeats)

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        counts = zip(self.parts, self.repeats[turn], strict=True)
        return [np.tile(np.arange(len(part)), count) for part, count in counts]


@dataclass(frozen=True)
class Weighted:
    """An epoch has as many pairs as all the corpora, and each corpus has its share of them.

    A corpus is read in shuffled passes that run on across epochs, so that no pair is seen again
    before all have been.
    """

    corpora: Sequence[Shards]
    weights: Sequence[float] | None
    """None for the corpora's sizes."""
    temperature: float

    @cached_property
    def parts(self) -> list[Split]:
        return [part for corpus in self.corpora for part in corpus.parts]

    def turn(self, epoch: int) -> int:
        return epoch - 1

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        masks = iter(usable)
        pools = [
            [lines[next(masks)[lines]] for lines in corpus.lines(0, (), seed)]
            for corpus in self.corpora
        ]
        sizes = np.array([sum(map(len, pool)) for pool in pools])
        logs = np.log(np.array(self.weights or sizes, dtype=float))
        shares = np.exp((logs - logs.max()) / self.temperature)
        per_epoch = shares / shares.sum() * sizes.sum()
        found: list[np.ndarray] = []
        for number, (pool, size, count) in enumerate(zip(pools, sizes, per_epoch, strict=True)):
            drawn = _times_drawn(size, round(turn * count), round((turn + 1) * count), seed, number)
            ends = np.cumsum([len(lines) for lines in pool])
            found += map(np.repeat, pool, np.split(drawn, ends[:-1]))
        return found


def _times_drawn(size: int, start: int, stop: int, *seed: int) -> np.ndarray:
    """How often each of `size` pairs occurs between two places in an endless row of passes."""

    def before(place: int) -> np.ndarray:
        passes, rest = divmod(place, size)
        return passes + (np.random.RandomState([*seed, passes]).permutation(size) < rest)

    return before(stop) - before(start)
