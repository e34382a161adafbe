"""Sorts sentences into batches that fit, and decodes those on an engine."""

import gc
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipetrain.data.corpora.batching import make_batches
from pipetrain.errors import RunError
from pipetrain.inference.memory import LaneMemory
from pipetrain.models.task import Task
from pipetrain.planning.placement import Place
from pipetrain.runtime.decoding import Capacity, DecodeRequest
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.memory import is_out_of_gpu_memory

log = logging.getLogger(__name__)

# Hypotheses in a batch. A CPU gains nothing from more, and small batches share out more evenly.
_MOST_ROWS = {"cpu": 512, "cuda": 4096}
# The exception is a narrow model, whose steps are so short that Python's share of them counts.
_WIDE_MODEL, _MOST_NARROW_ROWS = 512, 1280
_ROUNDS = 6  # Rounds of batches in one call of the engine. Between calls a run can stop.


@dataclass(frozen=True)
class BatchLimits:
    """How large a batch may be. Its cached tokens are its sources' and those that its beams try."""

    sentences: int
    enough_sentences: int
    """A batch of so many is not made smaller for the sake of having more batches."""
    tokens: float
    source_tokens: float

    @staticmethod
    def of(
        task: Task,
        places: Sequence[Place],
        capacity: Capacity,
        beam: int,
        chunk_tokens: float | None = None,
    ) -> "BatchLimits":
        """Return the limits that the flags set, lowered to what each GPU has room for.

        In training, `chunk_tokens` keeps the batches within the memory that an update needs.
        """
        data, rows = task.config.data, min(_MOST_ROWS[place.kind] for place in places)
        max_tokens = data.max_tokens_valid or data.max_tokens
        tokens, source_tokens = max_tokens * (1 + 2 * beam) if max_tokens else math.inf, math.inf
        if chunk_tokens and not data.max_tokens_valid:
            # A token's activations in training take as much as about ten cached ones.
            tokens = min(tokens, (capacity.spare_tokens + 10 * chunk_tokens) / capacity.in_flight)
        most = rows
        if all(place.kind == "cpu" for place in places):
            width = task.config.model.decoder_embed_dim
            most = max(rows, min(_MOST_NARROW_ROWS, rows * _WIDE_MODEL // width))
        for footprint, free in capacity.gpus:
            room = LaneMemory.of(footprint, task.family, capacity.in_flight, beam).room(free, rows)
            most, tokens = min(most, room.hypotheses), min(tokens, room.tokens)
            source_tokens = min(source_tokens, room.source_tokens)
        sentences = max(1, min(data.batch_size_valid or data.batch_size or most, most // beam))
        enough = max(1, rows // 4 // beam)
        return BatchLimits(sentences, enough, max(1, tokens), max(1, source_tokens))

    def split(self, costs: np.ndarray, sizes: np.ndarray, keep: np.ndarray) -> list[np.ndarray]:
        """Batch the sentences that `keep` marks, by their cached tokens and source tokens."""
        tokens = min(self.tokens, len(costs) * int(costs.max(initial=1)))
        # A long source counts for as much of the one limit as it takes of the other.
        source_costs = np.ceil(sizes * (tokens / self.source_tokens)).astype(np.int64)
        costs = np.maximum(costs, source_costs)
        return make_batches(
            costs,
            costs,
            keep=keep,
            max_tokens=max(1, int(tokens)),
            batch_size=self.sentences,
            multiple=1,
            seed=0,
        )

    def split_evenly(
        self, costs: np.ndarray, sizes: np.ndarray, keep: np.ndarray, count: int
    ) -> list[np.ndarray]:
        """Return `split` with the lowest limit on tokens that gives at most `count` batches."""

        def split(tokens: int) -> list[np.ndarray]:
            return replace(self, tokens=tokens).split(costs, sizes, keep)

        choices = range(1, math.ceil(min(self.tokens, len(costs) * int(costs.max()))))
        index = bisect_left(choices, True, key=lambda tokens: len(split(tokens)) <= count)
        return split(choices[index]) if index < len(choices) else self.split(costs, sizes, keep)


class DecodingBatcher:
    """Decodes any number of sentences, in batches that fit in memory."""

    def __init__(
        self, task: Task, engine: Engine, beam: int, chunk_tokens: float | None = None
    ) -> None:
        """In training, `chunk_tokens` keeps the batches within the memory that an update needs."""
        self._engine, capacity = engine, engine.decoding_capacity()
        self._in_flight = capacity.in_flight
        self.limits = BatchLimits.of(task, engine.job.plan.places, capacity, beam, chunk_tokens)

    def decode(
        self,
        costs: np.ndarray,
        sizes: np.ndarray,
        keep: np.ndarray,
        request: Callable[[np.ndarray], DecodeRequest],
    ) -> Iterator[list[tuple[np.ndarray, Any]]]:
        """Decode the sentences that `keep` marks, with the request that `request` makes of a batch.

        `costs` are their cached tokens, and `sizes` their sources' tokens. Yield a list for each
        call of the engine: each batch's indices, with its result.
        """
        concurrent, pending = self._in_flight * self._engine.job.replicas, keep.copy()
        batches = self._batches(costs, sizes, pending, concurrent)
        while submitted := batches[: _ROUNDS * concurrent]:
            if (results := self._attempt(list(map(request, submitted)))) is None:
                self._halve_limits(submitted, costs)
                batches = self._batches(costs, sizes, pending, concurrent)
                continue
            del batches[: len(submitted)]
            pending[np.concatenate(submitted)] = False
            yield list(zip(submitted, results, strict=True))

    def _batches(
        self, costs: np.ndarray, sizes: np.ndarray, keep: np.ndarray, concurrent: int
    ) -> list[np.ndarray]:
        """Return the batches with the longest first, so that the lanes end together."""
        limits = self.limits
        if concurrent == 1:
            return limits.split(costs, sizes, keep)[::-1]
        # With one batch each, all would wait for the longest sentences.
        for_two_each = math.ceil(np.count_nonzero(keep) / (2 * concurrent))
        sentences = min(limits.sentences, max(limits.enough_sentences, for_two_each))
        limits = replace(limits, sentences=sentences)
        batches = limits.split(costs, sizes, keep)
        if concurrent <= len(batches) <= _ROUNDS * concurrent:  # An odd one out would end alone.
            count = math.ceil(len(batches) / concurrent) * concurrent
            batches = limits.split_evenly(costs, sizes, keep, count)
        return batches[::-1]

    def _attempt(self, requests: Sequence[DecodeRequest]) -> list[Any] | None:
        """Return the results, or None if the only GPU has run out of memory.

        That happens when another program takes some. Several lanes cannot go on after an error.
        """
        job = self._engine.job
        try:
            return self._engine.decode(requests, self._in_flight)
        except Exception as error:
            if len(job.plan.places) * job.replicas > 1 or not is_out_of_gpu_memory(error):
                raise
        gc.collect()  # The error's frames hold the caches.
        return None

    def _halve_limits(self, failed: Sequence[np.ndarray], costs: np.ndarray) -> None:
        """Lower the limits to half of what these batches had."""
        if (sentences := max(map(len, failed))) == 1:
            raise RunError(
                f"{self._engine.job.plan.places[0]} ran out of memory in decoding one sentence.\n"
                "  Try a lower --beam or --max-len-b, --bf16, or more --pipeline-devices."
            )
        tokens = max(len(batch) * int(costs[batch].max()) for batch in failed)
        self.limits = replace(self.limits, sentences=sentences // 2, tokens=tokens // 2)
        log.info(f"the GPU ran out of memory, so batches now have {sentences // 2} sentence(s)")
