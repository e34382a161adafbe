"""An epoch's batches, cut into chunks ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.corpora.batching import (
    epoch_order,
    lacks_rejected_mask,
    make_batches,
    too_long_mask,
    usable_mask,
)
from pipetrain.data.corpora.mixture import Mixture, ShardMixture
from pipetrain.data.corpora.split import Split
from pipetrain.errors import UserError
from pipetrain.models.pairs import Pairs, count_labels, mask_token
from pipetrain.models.task import Task
from pipetrain.objectives.comparison import Comparison
from pipetrain.objectives.objective import Rows

Batches = list[list[Pairs]]
"""The batches of one call of the engine, each as its chunks."""

_PREFETCH = 2


class Loader:
    """Batches a split or a mixture of corpora, and cuts the batches into chunks.

    The pairs of all parts are numbered in one sequence, and a batch is an array of such numbers.
    Where the data has rejected translations, a chunk holds those as a second view of its pairs.
    """

    def __init__(
        self, data: Split | Mixture, task: Task, *, training: bool, pin: bool = False
    ) -> None:
        self.mixture = ShardMixture([data]) if isinstance(data, Split) else data
        self.task, self._training, self._pin = task, training, pin
        self._max_source_length, parts = task.config.model.max_source_positions, self.mixture.parts
        self._usable = [self._usable_pairs(split) for split in parts]
        if not training:
            self.split.load_into_memory()
        self._starts = np.cumsum([0, *map(len, parts)])
        self._source_sizes = np.concatenate([split.source.sizes for split in parts])
        self._target_sizes = np.concatenate([split.target.sizes for split in parts])
        rejected = [split.rejected.sizes for split in parts if split.rejected is not None]
        self._rejected_sizes = np.concatenate(rejected) if rejected else None
        self.reference: np.ndarray | None = None
        """Each pair's margin under the starting model, if the objective needs it."""
        if rejected and task.objective.needs_reference:
            self.reference = np.zeros(self.pair_count)  # Enough to plan with.
        self._batches_of_turn = lru_cache(1)(self._make_batches)
        first = self.batches_of(1)
        self.tokens_per_batch = self._sizes(np.concatenate(first))[1].sum() / len(first)

    @property
    def split(self) -> Split:
        """The one split of a validation set's loader."""
        return self.mixture.parts[0]

    @property
    def name(self) -> str:
        """What messages call the data."""
        return ", ".join(split.name for split in self.mixture.parts)

    @property
    def pair_count(self) -> int:
        return int(self._starts[-1])

    @property
    def pair_metrics(self) -> tuple[str, ...]:
        """The objective's metrics that compare translations, if the data has rejected ones."""
        return () if self._rejected_sizes is None else self.task.objective.pair_metrics

    def batches_of(self, epoch: int) -> list[np.ndarray]:
        """Return an epoch's batches, before they are shuffled."""
        return self._batches_of_turn(self.mixture.turn(epoch))

    def count_batches(self, epoch: int) -> int:
        return len(self.batches_of(epoch))

    def pairs_per_part(self, epoch: int) -> np.ndarray:
        """Return how many pairs of each part the epoch has."""
        return np.histogram(self._pairs(np.concatenate(self.batches_of(epoch))), self._starts)[0]

    def epoch(
        self, epoch: int, done: int, size: int, chunks: int
    ) -> Generator[Batches, None, None]:
        """Yield the batches after the first `done`, `size` at a time, each cut into `chunks`."""
        batches = self.batches_of(epoch)
        order = epoch_order(len(batches), self.task.config.common.seed, epoch)[done:]
        expand = self._training and self.task.objective.expands_in(epoch)
        with ThreadPoolExecutor(1, thread_name_prefix="loader") as thread:
            ahead: deque = deque()
            for start in range(0, len(order), size):
                group = [batches[index] for index in order[start : start + size]]
                ahead.append(thread.submit(self._load_group, group, chunks, expand))
                if len(ahead) > _PREFETCH:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def count(self, batches: Batches) -> Meter:
        """Return a meter with the batches' target tokens and sentences, each counted once."""
        chunks = [pairs for batch in batches for pairs in batch]
        return Meter(
            tokens=sum(pairs.counted_tokens for pairs in chunks),
            sentences=sum(pairs.sentences // pairs.views for pairs in chunks),
        )

    def sample(self) -> list[Callable[[int], list[Pairs]]]:
        """Return batches to plan with: the two most like the mean, and last the largest.

        Each is a function that takes a chunk count and cuts the batch.
        """
        batches = self.batches_of(1)
        # The balance depends on the ratio of source to target tokens, and overhead on sentences.
        counts = np.array(
            [[len(batch), *(side.sum() for side in self._work(batch))] for batch in batches]
        )
        unusual = np.abs(counts / counts.mean(0) - 1) @ [0.2, 1, 1]
        picks = [*unusual.argsort()[:2], counts[:, 1:].sum(1).argmax()]
        return [self._cutter(batches[index], Comparison(), self._training) for index in picks]

    def unmeasured_batches(self) -> list[np.ndarray]:
        """Batch each usable pair once, and return the batches with a NaN in `reference`."""
        assert self.reference is not None
        batches = self._batch_pairs(np.arange(self.pair_count))
        return [batch for batch in batches if np.isnan(self.reference[batch]).any()]

    def margin_chunks(self, batch: np.ndarray, chunks: int) -> list[Pairs]:
        """Cut a batch into chunks for which the objective gives each pair's margin."""
        return self._cutter(batch, Comparison(wants_margins=True), self._training)(chunks)

    def _usable_pairs(self, split: Split) -> np.ndarray:
        """Return a mask of the pairs to keep, and refuse a split without any."""
        config = self.task.config
        limits = (
            self._max_source_length,
            config.model.max_target_positions,
            config.data.truncate_source,
        )
        keep = usable_mask(split, *limits) if self._training else ~too_long_mask(split, *limits)
        keep &= ~lacks_rejected_mask(split)
        if not keep.any():
            sides = "on both sides" + (
                "" if split.rejected is None else " and a rejected translation"
            )
            raise UserError(
                f"{split.name} has no usable pair among its {len(split):,}. Expected text "
                f"{sides}, of at most {limits[0]} source and {limits[1]} target tokens."
            )
        return keep

    def _make_batches(self, turn: int) -> list[np.ndarray]:
        """Batch the pairs that the mixture draws for one turn."""
        return self._batch_pairs(self._pairs_of_turn(turn))

    def _pairs_of_turn(self, turn: int) -> np.ndarray:
        """Return the pairs that the mixture draws for one turn, of which some may be unusable."""
        lines = self.mixture.lines(turn, self._usable, self.task.config.common.seed)
        starts = zip(lines, self._starts, strict=False)
        return np.concatenate([part + start for part, start in starts])

    def _batch_pairs(self, pairs: np.ndarray) -> list[np.ndarray]:
        """Batch those of the pairs that are usable."""
        keep = np.concatenate(self._usable)[pairs]
        rejected = None if self._rejected_sizes is None else self._rejected_sizes[pairs]
        return [pairs[batch] for batch in self._group(*self._sizes(pairs), keep, rejected)]

    def _group(
        self,
        source_sizes: np.ndarray,
        target_sizes: np.ndarray,
        keep: np.ndarray,
        rejected_sizes: np.ndarray | None = None,
        multiple: int | None = None,
    ) -> list[np.ndarray]:
        """Group the indices of the lengths to `keep` into batches."""
        data = self.task.config.data
        # When it truncates, fairseq counts the end of each shorter source twice.
        source_sizes = np.minimum(source_sizes + data.truncate_source, self._max_source_length)
        return make_batches(
            *_with_rejected(source_sizes, target_sizes, rejected_sizes),
            keep=keep,
            max_tokens=(not self._training and data.max_tokens_valid) or data.max_tokens,
            batch_size=(not self._training and data.batch_size_valid) or data.batch_size,
            multiple=multiple or data.required_batch_size_multiple,
            seed=self.task.config.common.seed,
        )

    def _pairs(self, batch: np.ndarray) -> np.ndarray:
        """Return the numbers of a batch's pairs."""
        return batch

    def _sizes(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lengths of a batch's sources, before any truncation, and of its targets."""
        return self._source_sizes[batch], self._target_sizes[batch]

    def _work(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source and target tokens that the model reads for each of a batch's pairs."""
        sources, targets = self._sizes(batch)
        rejected = None if self._rejected_sizes is None else self._rejected_sizes[batch]
        return _with_rejected(np.minimum(sources, self._max_source_length), targets, rejected)

    def _locate(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's part, and its line in that part."""
        parts = self._starts.searchsorted(pairs, side="right") - 1
        return parts, pairs - self._starts[parts]

    def _lines(self, batch: np.ndarray) -> Iterator[tuple[Split, int]]:
        """Yield the split and the line of each pair."""
        parts, lines = self._locate(self._pairs(batch))
        for part, line in zip(parts.tolist(), lines.tolist(), strict=True):
            yield self.mixture.parts[part], line

    def _read_ids(self, batch: np.ndarray) -> tuple[Rows, Rows]:
        """Return the token ids of a batch's sources and targets, whole and unmasked."""
        lines = list(self._lines(batch))
        sources = [split.source[line] for split, line in lines]
        return sources, [split.target[line] for split, line in lines]

    def _read_batch(self, batch: np.ndarray) -> tuple[Rows, Rows]:
        """Return a batch's sources and targets as the model reads them."""
        sources, targets = [], []
        rows = zip(self._lines(batch), *self._read_ids(batch), strict=True)
        for (split, _), source, target in rows:
            sources.append(split.source.side.truncate(source, self._max_source_length))
            targets.append(mask_token(target, split.target.side.masked))
        return sources, targets

    def _cutter(
        self, batch: np.ndarray, comparison: Comparison, expand: bool
    ) -> Callable[[int], list[Pairs]]:
        """Read a batch, and return a function that cuts it into a number of chunks.

        With `expand`, a chunk has the objective's views of its pairs.
        """
        sources, targets = self._read_batch(batch)
        if self._rejected_sizes is None:
            return lambda chunks: self.task.make_chunks(sources, targets, chunks, expand)
        rejected = [
            mask_token(split.sides[-1][line], split.target.side.masked)
            for split, line in self._lines(batch)
        ]
        if self.reference is not None:
            comparison = replace(comparison, reference=self.reference[batch])
        return partial(
            self.task.family.make_compared_chunks, sources, targets, rejected, comparison
        )

    def _tokens_per_pair(self, batches: Sequence[np.ndarray]) -> float:
        """Return the mean number of target tokens that count in the loss."""
        pairs = np.concatenate(batches)
        return count_labels(self._read_batch(pairs)[1]) / len(pairs)

    @cached_property
    def _comparison_for_validation(self) -> Comparison:
        """The same for all batches, so that a set's loss does not depend on their sizes."""
        return Comparison(self._tokens_per_pair(self.batches_of(1)))

    def _load_group(self, batches: Sequence[np.ndarray], chunks: int, expand: bool) -> Batches:
        """Read batches and cut them into chunks, in pinned memory if that was asked for."""
        if self._rejected_sizes is None:
            comparison = Comparison()
        elif self._training:
            comparison = Comparison(self._tokens_per_pair(batches))
        else:
            comparison = self._comparison_for_validation
        group = [self._cutter(batch, comparison, expand)(chunks) for batch in batches]
        if self._pin:
            for batch in group:
                for pairs in batch:
                    pairs.pin_memory()
        return group


def _with_rejected(
    source_sizes: np.ndarray, target_sizes: np.ndarray, rejected_sizes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and target tokens of pairs that are read once with each translation."""
    if rejected_sizes is None:
        return source_sizes, target_sizes
    return 2 * source_sizes, target_sizes + rejected_sizes
