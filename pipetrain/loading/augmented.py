"""Batches of training pairs that each epoch shows in other cases and other subwords."""

import heapq
import itertools
import math
from functools import cache, lru_cache

import numpy as np

from pipetrain.data.augmenting.augmenter import DRAWS, Augmenter
from pipetrain.data.augmenting.pairs import log_upper_case
from pipetrain.data.training_data import TrainingData
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.objectives.objective import Rows

_ENTRY = np.dtype([("pair", "i8"), ("draw", "i4"), ("sizes", "i4", 2)])
_BLOCK = 4096  # So many pairs are measured at once.
_SPARE_SHARE = 0.005  # Of the batches, for epochs whose draws come out longer than the first's.
_STREAM = 0xA06  # Keeps the draws apart from others of the same seed and epoch.


def training_loader(data: TrainingData, task: Task, pin: bool = False) -> Loader:
    """Return the loader of a run's training pairs."""
    settings = task.config.data
    if not (settings.augment_case or settings.subword_dropout):
        return Loader(data.mixture, task, training=True, pin=pin)
    if settings.augment_case:
        for part in data.mixture.parts:
            log_upper_case(part, data.tokenizer_of(part))
    return AugmentingLoader(data, task, pin)


class AugmentingLoader(Loader):
    """Draws what becomes of each pair of an epoch, and batches the pairs by their new lengths.

    A batch is an array of entries, each with a pair's number, its draw and its two lengths. Epochs
    with the same pairs have equally many batches, so that the schedule knows where the run ends.
    """

    def __init__(self, data: TrainingData, task: Task, pin: bool = False) -> None:
        config, parts = task.config, data.mixture.parts
        tokenizers = list(map(data.tokenizer_of, parts))
        self._augmenter = Augmenter(parts, tokenizers, config.data, config.common.seed)
        self._entries_of = lru_cache(1)(self._draw_entries)
        self._batches_of_epoch = lru_cache(1)(self._make_epoch)
        self._limits_of_turn = cache(self._measure_turn)
        super().__init__(data.mixture, task, training=True, pin=pin)

    def batches_of(self, epoch: int) -> list[np.ndarray]:
        return self._batches_of_epoch(epoch)

    def count_batches(self, epoch: int) -> int:
        return self._limits_of_turn(self.mixture.turn(epoch))[0]

    def _pairs(self, batch: np.ndarray) -> np.ndarray:
        return batch["pair"]

    def _sizes(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return batch["sizes"][:, 0], batch["sizes"][:, 1]

    def _read_ids(self, batch: np.ndarray) -> tuple[Rows, Rows]:
        sources, targets = self._augmenter.rows(*self._locate(batch["pair"]), batch["draw"])
        return sources, targets

    def _draw_entries(self, epoch: int) -> np.ndarray:
        """Return an entry for each usable pair of the epoch. One that gets too long is plain."""
        config, pairs = self.task.config, self._pairs_of_turn(self.mixture.turn(epoch))
        entries = self._plain_entries(pairs[np.concatenate(self._usable)[pairs]])
        random = np.random.RandomState([config.common.seed, epoch, _STREAM])
        draws = random.randint(1, DRAWS, len(entries), dtype=np.int32)
        limits = np.array([config.model.max_source_positions, config.model.max_target_positions])
        if config.data.max_tokens:
            limits = np.minimum(limits, [config.data.max_tokens - config.data.truncate_source] * 2)
        chosen = np.flatnonzero(self._augmenter.changes(draws))
        for start in range(0, len(chosen), _BLOCK):
            block = chosen[start : start + _BLOCK]
            sizes = self._augmenter.sizes(*self._locate(entries["pair"][block]), draws[block]).T
            fits = (sizes <= limits).all(1)
            entries["draw"][block[fits]] = draws[block[fits]]
            entries["sizes"][block[fits]] = sizes[fits]
        return entries

    def _plain_entries(self, pairs: np.ndarray) -> np.ndarray:
        """Return entries that show the pairs as they are."""
        entries = np.zeros(len(pairs), _ENTRY)
        entries["pair"], entries["sizes"] = pairs, np.stack(super()._sizes(pairs), axis=1)
        return entries

    def _batch_entries(self, entries: np.ndarray, multiple: int | None = None) -> list[np.ndarray]:
        keep = np.ones(len(entries), bool)
        batches = self._group(*self._sizes(entries), keep, multiple=multiple)
        return [entries[batch] for batch in batches]

    def _batch_tightly(self, entries: np.ndarray, count: int) -> list[np.ndarray]:
        """Batch the entries. To get down to `count`, the last batches may be no multiple."""
        batches, repacked = self._batch_entries(entries), 1
        while len(batches) > count and repacked < len(batches):
            repacked *= 4
            batches[-repacked:] = self._batch_entries(np.concatenate(batches[-repacked:]), 1)
        return batches

    def _measure_turn(self, turn: int) -> tuple[int, int]:
        """Return how many batches an epoch of this turn has, and the most tokens in one of them.

        Both follow from the turn's first epoch, which is also the one that memory is planned on.
        """
        first = next(epoch for epoch in itertools.count(1) if self.mixture.turn(epoch) == turn)
        entries = self._entries_of(first)
        batches = self._batch_entries(entries)
        spare = math.ceil(_SPARE_SHARE * len(batches)) if self.task.config.data.max_tokens else 0
        plain = self._batch_entries(self._plain_entries(entries["pair"]))
        count = min(max(len(batches) + spare, len(plain)), len(entries))
        return count, max(int(batch["sizes"].sum()) for batch in self._divide(batches, count))

    def _make_epoch(self, epoch: int) -> list[np.ndarray]:
        """Batch an epoch's entries within the limits of its turn."""
        count, most_tokens = self._limits_of_turn(self.mixture.turn(epoch))
        entries, step = self._entries_of(epoch), 64
        self._entries_of.cache_clear()  # The batches take their place in memory.
        while len(batches := self._batch_tightly(entries, count)) > count:
            # As a last resort, more and more pairs are shown as they are.
            undone = entries["draw"] % step == 0
            entries[undone], step = self._plain_entries(entries["pair"][undone]), step // 2
        return [self._shorten(batch, most_tokens) for batch in self._divide(batches, count)]

    def _divide(self, batches: list[np.ndarray], count: int) -> list[np.ndarray]:
        """Halve the batches with the most pairs until there are `count`."""
        batches, multiple = list(batches), self.task.config.data.required_batch_size_multiple
        largest = [(-len(batch), index) for index, batch in enumerate(batches)]
        heapq.heapify(largest)
        while len(batches) < count:
            index = heapq.heappop(largest)[1]
            half = len(batches[index]) // 2
            batches[index], rest = np.split(batches[index], [half - half % multiple or half])
            batches.append(rest)
            for changed in (index, len(batches) - 1):
                heapq.heappush(largest, (-len(batches[changed]), changed))
        return batches

    def _shorten(self, batch: np.ndarray, most_tokens: int) -> np.ndarray:
        """Show the pairs that grew most as they are, until the batch has at most so many tokens."""
        if (excess := batch["sizes"].sum() - most_tokens) > 0:
            plain = self._plain_entries(batch["pair"])
            growth = batch["sizes"] - plain["sizes"]
            savings = np.where((growth >= 0).all(1), growth.sum(1), 0)
            order = np.argsort(-savings, kind="stable")[: np.count_nonzero(savings)]
            undone = order[: savings[order].cumsum().searchsorted(excess) + 1]
            batch[undone] = plain[undone]
        return batch
