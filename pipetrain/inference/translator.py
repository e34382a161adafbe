"""Translating any number of sentences: batching, length limits and blank lines."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pipetrain.data.corpora.batching import make_batches
from pipetrain.errors import UserError
from pipetrain.inference.beam import BeamSearch
from pipetrain.inference.pretrained_search import PretrainedSearch
from pipetrain.models.pairs import Pairs
from pipetrain.runtime.decoding import Request
from pipetrain.runtime.engine import Engine
from pipetrain.schema.pretrained import Pretrained
from pipetrain.task import Task

log = logging.getLogger(__name__)

# Hypotheses in a batch. A CPU gains nothing from more, and small batches share out more evenly.
_MOST_ROWS = {"cpu": 512, "cuda": 4096}
_ROUNDS = 6  # Of batches in flight, in one call of the engine. Between calls a run can stop.


class Translator:
    """Sizes are counted in cached tokens: a source's, and those that its beam is likely to try."""

    def __init__(self, task: Task, engine: Engine, chunk_tokens: float | None = None) -> None:
        """In training, `chunk_tokens` keeps it within the memory that an update needs."""
        self._task, self._engine, data = task, engine, task.config.data
        self._in_training = chunk_tokens is not None
        self._in_flight, spare = engine.decoding_capacity()
        beam, pretrained = task.config.generation.beam, task.config.model.pretrained
        self._search: Callable[..., BeamSearch] = BeamSearch
        if pretrained:
            self._search = partial(PretrainedSearch, Pretrained.parse(pretrained))
        rows = min(_MOST_ROWS[place.kind] for place in engine.job.plan.places)
        self._batch_size = min(
            data.batch_size_valid or data.batch_size or rows, max(1, rows // beam)
        )
        tokens = data.max_tokens_valid or data.max_tokens
        self._budget = tokens * (1 + 2 * beam) if tokens else np.inf
        if chunk_tokens and not data.max_tokens_valid:
            # A token's activations in training take as much as about ten cached ones.
            self._budget = min(self._budget, (spare + 10 * chunk_tokens) / self._in_flight)

    def translate(
        self, sources: Sequence[np.ndarray], on_progress: Callable[[int], object] = int
    ) -> list[list[int]]:
        """Token ids for each source. A blank stays blank, and an over-long source is cut."""
        model, generation = self._task.config.model, self._task.config.generation
        side = self._task.family.vocabulary.source
        sources = [side.cut(source, model.max_source_positions) for source in sources]
        sizes = np.array([len(source) for source in sources])
        limits = generation.max_len_a * sizes + generation.max_len_b
        limits = limits.clip(max=model.max_target_positions - 1).astype(int)
        likely = np.minimum(limits, generation.min_len + 8 + 3 * sizes // 2)
        outputs: list[list[int]] = [[] for _ in sources]
        left, broken = sizes > side.blank, 0
        # A search that outgrows its room gives sentences up. They get room for their limits next.
        for lengths in (likely, limits):
            batches = self._batches(sizes + generation.beam * (lengths + 1), left)
            group = _ROUNDS * self._in_flight * self._engine.job.replicas
            for first in range(0, len(batches), group):
                own, before = batches[first : first + group], left.sum()
                requests = [self._request(b, sources, limits[b], lengths[b].max()) for b in own]
                for batch, found in zip(
                    own, self._engine.decode(requests, self._in_flight), strict=True
                ):
                    for index, hypothesis in zip(batch, found, strict=True):
                        if hypothesis:
                            outputs[index], left[index] = hypothesis.tokens, False
                            broken += not math.isfinite(hypothesis.score)
                if broken and not self._in_training:
                    raise UserError(self._not_finite(broken))
                on_progress(int(before - left.sum()))
        if broken:  # The run has yet to be saved, and may recover.
            log.warning(self._not_finite(broken))
        return outputs

    def _not_finite(self, sentences: int) -> str:
        remedy = "It has probably diverged; use an earlier checkpoint."
        if self._task.config.common.fp16:
            remedy = "Its values may be too large for --fp16; use --bf16 or neither."
        return f"the model gave scores that are not finite for {sentences} sentence(s). {remedy}"

    def _batches(self, costs: np.ndarray, keep: np.ndarray) -> list[np.ndarray]:
        """The longest first, so that the lanes end together."""
        budget = max(1, int(self._budget)) if np.isfinite(self._budget) else None
        return make_batches(
            costs,
            costs,
            keep=keep,
            max_tokens=budget,
            batch_size=self._batch_size,
            multiple=1,
            seed=0,
        )[::-1]

    def _request(
        self, batch: np.ndarray, sources: Sequence[np.ndarray], limits: np.ndarray, length: int
    ) -> Request:
        generation, vocabulary = self._task.config.generation, self._task.family.vocabulary
        own = [sources[index] for index in batch]
        room: float = len(own) * generation.beam * (int(length) + 1)
        if np.isfinite(self._budget):
            room = max(room, self._budget - len(own) * max(map(len, own)))
        search = partial(self._search, generation, vocabulary, limits.tolist(), room)
        return Request(Pairs(own, [source[-1:] for source in own], vocabulary.start), search)
