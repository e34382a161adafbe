"""Decides which pairs of which splits make up an epoch, from the seed and the epoch alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipetrain.data.corpora.split import Split


@dataclass(frozen=True)
class ShardMixture:
    """A mixture of whole splits, joined as fairseq joins them."""

    parts: Sequence[Split]
    repeats: Sequence[Sequence[int]] = ((1,),)
    """How often each part occurs, as [turn][part]. The epochs cycle through the turns."""

    def turn(self, epoch: int) -> int:
        """Return a number that is equal for epochs with the same pairs."""
        return (epoch - 1) % len(self.repeats)

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        """Return a turn's pair indices in each part, with repeats, whether usable or not."""
        counts = zip(self.parts, self.repeats[turn], strict=True)
        return [np.tile(np.arange(len(part)), count) for part, count in counts]


@dataclass(frozen=True)
class WeightedMixture:
    """A mixture whose epoch has as many pairs as all corpora, shared out by their weights.

    A corpus is read in shuffled passes that run on across epochs, so that no pair is seen again
    before all have been.
    """

    corpora: Sequence[ShardMixture]
    weights: Sequence[float] | None
    """None weights the corpora by their sizes."""
    temperature: float

    @cached_property
    def parts(self) -> list[Split]:
        return [part for corpus in self.corpora for part in corpus.parts]

    def turn(self, epoch: int) -> int:
        """Return a number that differs for each epoch, since each draws other pairs."""
        return epoch - 1

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        """Return a turn's pair indices in each part, with repeats, from among the `usable` ones."""
        masks = iter(usable)
        pools = [
            [lines[next(masks)[lines]] for lines in corpus.lines(0, (), seed)]
            for corpus in self.corpora
        ]
        sizes = np.array([sum(map(len, pool)) for pool in pools])
        logs = np.log(np.array(self.weights or sizes, dtype=float))
        shares = np.exp((logs - logs.max()) / self.temperature)
        per_epoch = shares / shares.sum() * sizes.sum()
        indices: list[np.ndarray] = []
        for number, (pool, size, count) in enumerate(zip(pools, sizes, per_epoch, strict=True)):
            start, stop = round(turn * count), round((turn + 1) * count)
            repeats = _count_draws(size, start, stop, seed, number)
            ends = np.cumsum([len(lines) for lines in pool])
            indices += map(np.repeat, pool, np.split(repeats, ends[:-1]))
        return indices


@dataclass(frozen=True)
class TwoWayMixture:
    """A mixture that shows each pair which `forward` draws the other way round as well."""

    forward: ShardMixture | WeightedMixture
    reverse: Mapping[int, Split]
    """The reverse of those parts of `forward` that get one, by the part's index."""
    epochs: int | None
    """The last epoch that has the reverse pairs. None for all epochs."""

    @cached_property
    def parts(self) -> list[Split]:
        return [*self.forward.parts, *self.reverse.values()]

    def turn(self, epoch: int) -> int:
        """Return a number that is equal for epochs with the same pairs, and odd for one way."""
        return 2 * self.forward.turn(epoch) + (self.epochs is not None and epoch > self.epochs)

    def lines(self, turn: int, usable: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
        """Return a turn's pair indices in each part, with repeats, whether usable or not."""
        forward_turn, is_one_way = divmod(turn, 2)
        lines = self.forward.lines(forward_turn, usable[: len(self.forward.parts)], seed)
        return lines + [lines[part][:0] if is_one_way else lines[part] for part in self.reverse]


Mixture = ShardMixture | WeightedMixture | TwoWayMixture
"""A rule for drawing each epoch's pairs from several splits, its `parts`."""


def _count_draws(size: int, start: int, stop: int, *seed: int) -> np.ndarray:
    """Count how often each of `size` pairs occurs in a range of endless shuffled passes."""

    def counts_before(position: int) -> np.ndarray:
        passes, rest = divmod(position, size)
        return passes + (np.random.RandomState([*seed, passes]).permutation(size) < rest)

    return counts_before(stop) - counts_before(start)
