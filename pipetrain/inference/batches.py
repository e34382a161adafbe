"""Sorts sentences into batches that fit, and decodes those on an engine."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipetrain.data.corpora.batching import make_batches
from pipetrain.runtime.decoding import DecodeRequest
from pipetrain.runtime.engine import Engine
from pipetrain.schema import DataConfig

# Hypotheses in a batch. A CPU gains nothing from more, and small batches share out more evenly.
_MOST_ROWS = {"cpu": 512, "cuda": 4096}
_ROUNDS = 6  # Rounds of batches in one call of the engine. Between calls a run can stop.


class DecodingBatcher:
    """Batches sentences by their cached tokens: a source's, and those its beam is likely to try."""

    def __init__(
        self, data: DataConfig, engine: Engine, beam: int, chunk_tokens: float | None = None
    ) -> None:
        """In training, `chunk_tokens` keeps the batches within the memory that an update needs."""
        self._engine = engine
        self._in_flight, spare = engine.decoding_capacity()
        rows = min(_MOST_ROWS[place.kind] for place in engine.job.plan.places)
        self._max_size = min(data.batch_size_valid or data.batch_size or rows, max(1, rows // beam))
        self._min_size = max(1, rows // 4 // beam)
        tokens = data.max_tokens_valid or data.max_tokens
        self.budget = tokens * (1 + 2 * beam) if tokens else np.inf
        if chunk_tokens and not data.max_tokens_valid:
            # A token's activations in training take as much as about ten cached ones.
            self.budget = min(self.budget, (spare + 10 * chunk_tokens) / self._in_flight)

    def decode(
        self, costs: np.ndarray, keep: np.ndarray, request: Callable[[np.ndarray], DecodeRequest]
    ) -> Iterator[list[tuple[np.ndarray, Any]]]:
        """Decode the sentences that `keep` marks, with the request that `request` makes of a batch.

        Yield a list for each call of the engine: each batch's indices, with its result.
        """
        concurrent, size = self._in_flight * self._engine.job.replicas, self._max_size
        if concurrent > 1:  # With one batch each, all would wait for the longest sentences.
            for_two_each = math.ceil(np.count_nonzero(keep) / (2 * concurrent))
            size = min(size, max(self._min_size, for_two_each))
        batches = make_batches(
            costs,
            costs,
            keep=keep,
            max_tokens=max(1, int(self.budget)) if np.isfinite(self.budget) else None,
            batch_size=size,
            multiple=1,
            seed=0,
        )[::-1]  # The longest first, so that the lanes end together.
        per_call = _ROUNDS * concurrent
        for first in range(0, len(batches), per_call):
            submitted = batches[first : first + per_call]
            results = self._engine.decode(list(map(request, submitted)), self._in_flight)
            yield list(zip(submitted, results, strict=True))
