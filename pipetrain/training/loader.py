"""A split's batches, cut into chunks ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.corpora.batching import epoch_order, make_batches, too_long, usable
from pipetrain.data.corpora.split import Split
from pipetrain.errors import UserError
from pipetrain.inference.scores import prepare_to_score
from pipetrain.models.pairs import Pairs, hide
from pipetrain.objectives.objective import Rows
from pipetrain.task import Task

Batches = list[list[Pairs]]
"""The batches of one call of the engine, each as its chunks."""

_AHEAD = 2


class Loader:
    def __init__(self, split: Split, task: Task, *, training: bool, pin: bool = False) -> None:
        self._task, config = task, task.config
        data, self._seed = config.data, config.common.seed
        limits = config.model.max_source_positions, config.model.max_target_positions
        truncate, self._longest = data.truncate_source, limits[0]
        keep = usable(split, *limits, truncate) if training else ~too_long(split, *limits, truncate)
        if not keep.any():
            raise UserError(
                f"{split.name} has no usable pair among its {len(split):,}. Expected text on both "
                f"sides, of at most {limits[0]} source and {limits[1]} target tokens."
            )
        if not training:
            split.hold()
            if config.validation.eval_bleu:
                prepare_to_score(split, task.tokenizer, config.generation)
        self.split, self._pin = split, pin
        self.batches = make_batches(
            # When it truncates, fairseq counts the end of each shorter source twice.
            np.minimum(split.source.sizes + truncate, self._longest),
            split.target.sizes,
            keep=keep,
            max_tokens=(not training and data.max_tokens_valid) or data.max_tokens,
            batch_size=(not training and data.batch_size_valid) or data.batch_size,
            multiple=data.required_batch_size_multiple,
            seed=self._seed,
        )
        self.tokens_per_batch = split.target.sizes[keep].sum() / len(self.batches)

    def epoch(
        self, epoch: int, done: int, size: int, chunks: int
    ) -> Generator[Batches, None, None]:
        """The batches that remain after the first `done`, `size` at a time."""
        order = epoch_order(len(self.batches), self._seed, epoch)[done:]
        with ThreadPoolExecutor(1, thread_name_prefix="loader") as thread:
            ahead: deque = deque()
            for start in range(0, len(order), size):
                ahead.append(thread.submit(self._group, order[start : start + size], chunks))
                if len(ahead) > _AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def count(self, batches: Batches) -> Meter:
        chunks, views = [pairs for batch in batches for pairs in batch], self._task.objective.views
        return Meter(
            tokens=sum(pairs.target_tokens - pairs.hidden_tokens for pairs in chunks) // views,
            sentences=sum(pairs.sentences for pairs in chunks) // views,
        )

    def sample(self) -> list[Callable[[int], list[Pairs]]]:
        """A few batches to plan with, the two most like the mean, and last the largest.

        Each is a function that cuts it into so many chunks.
        """
        sizes = np.minimum(self.split.source.sizes, self._longest), self.split.target.sizes
        # The balance depends on the ratio of source to target tokens, and overhead on sentences.
        counts = np.array([[len(b), *(side[b].sum() for side in sizes)] for b in self.batches])
        unusual = np.abs(counts / counts.mean(0) - 1) @ [0.2, 1, 1]
        picks = [*unusual.argsort()[:2], counts[:, 1:].sum(1).argmax()]
        return [partial(self._task.cut, *self._sentences(index)) for index in picks]

    def _sentences(self, batch: int) -> tuple[Rows, Rows]:
        source, target, lines = self.split.source, self.split.target, self.batches[batch]
        sources = [source.side.cut(source[line], self._longest) for line in lines]
        return sources, [hide(target[line], target.side.masked) for line in lines]

    def _group(self, batches: Sequence[int] | np.ndarray, chunks: int) -> Batches:
        group = [self._task.cut(*self._sentences(batch), chunks) for batch in batches]
        if self._pin:
            for batch in group:
                for pairs in batch:
                    pairs.pin_memory()
        return group
