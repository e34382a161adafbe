"""A split's batches, cut into chunks ahead of the step that needs them."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipetrain.data.batching import epoch_order, make_batches, too_long, usable
from pipetrain.data.split import Split
from pipetrain.errors import UserError
from pipetrain.model.pairs import Pairs, split_pairs
from pipetrain.schema import Config

Sentences = list[np.ndarray]
Group = list[list[Pairs]]
"""The batches of one call of the engine, each as its chunks."""

_AHEAD = 2


class Loader:
    def __init__(self, split: Split, config: Config, *, training: bool, pin: bool = False) -> None:
        data, self._seed = config.data, config.common.seed
        limits = config.model.max_source_positions, config.model.max_target_positions
        keep = usable(split, *limits) if training else ~too_long(split, *limits)
        if not keep.any():
            raise UserError(
                f"{split.name} has no usable pair among its {len(split):,}. Expected text on both "
                f"sides, of at most {limits[0]} source and {limits[1]} target tokens."
            )
        self.split, self._pin = split, pin
        self.batches = make_batches(
            split.source.sizes,
            split.target.sizes,
            keep=keep,
            max_tokens=(not training and data.max_tokens_valid) or data.max_tokens,
            batch_size=(not training and data.batch_size_valid) or data.batch_size,
            multiple=data.required_batch_size_multiple,
            seed=self._seed,
        )
        self.tokens_per_batch = split.target.sizes[keep].sum() / len(self.batches)

    def epoch(self, epoch: int, done: int, size: int, chunks: int) -> Generator[Group, None, None]:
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

    def sample(self) -> list[tuple[Sentences, Sentences]]:
        """A few batches to plan with, the two most like the mean, and last the largest."""
        sizes = self.split.source.sizes, self.split.target.sizes
        # The balance depends on the ratio of source to target tokens, and overhead on sentences.
        counts = np.array([[len(b), *(side[b].sum() for side in sizes)] for b in self.batches])
        unusual = np.abs(counts / counts.mean(0) - 1) @ [0.2, 1, 1]
        picks = [*unusual.argsort()[:2], counts[:, 1:].sum(1).argmax()]
        return [self._sentences(index) for index in picks]

    def _sentences(self, batch: int) -> tuple[Sentences, Sentences]:
        source, target, lines = self.split.source, self.split.target, self.batches[batch]
        return [source[line] for line in lines], [target[line] for line in lines]

    def _group(self, batches: Sequence[int] | np.ndarray, chunks: int) -> Group:
        group = [split_pairs(*self._sentences(batch), chunks) for batch in batches]
        if self._pin:
            for batch in group:
                for pairs in batch:
                    pairs.pin_memory()
        return group
