"""Translating any number of sentences: length limits, blank lines and samples."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipetrain.errors import UserError
from pipetrain.inference.batches import Batches
from pipetrain.inference.beam import BeamSearch, Hypothesis
from pipetrain.inference.pretrained_search import PretrainedSearch
from pipetrain.models.pairs import Pairs
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.decoding import Request
from pipetrain.runtime.engine import Engine
from pipetrain.schema import Config
from pipetrain.schema.pretrained import Pretrained
from pipetrain.task import Task

log = logging.getLogger(__name__)

OnProgress = Callable[[int], object]
"""It is told how many more sentences are done."""


def unwatched(sentences: int) -> None:
    """Where nobody follows the progress."""


class Translator:
    def __init__(self, task: Task, engine: Engine, chunk_tokens: float | None = None) -> None:
        """In training, `chunk_tokens` keeps it within the memory that an update needs."""
        self._config, self._vocabulary = task.config, task.family.vocabulary
        self._in_training, generation = chunk_tokens is not None, task.config.generation
        # Each sample is a sentence of its own, with a beam of one.
        self._samples = generation.nbest if generation.sampling else 0
        self._rules = replace(generation, beam=1) if self._samples else generation
        self._search: Callable[..., BeamSearch] = BeamSearch
        if pretrained := task.config.model.pretrained:
            self._search = partial(PretrainedSearch, Pretrained.parse(pretrained))
        self._batches = Batches(task.config.data, engine, self._rules.beam, chunk_tokens)

    def translate(
        self, sources: Sequence[np.ndarray], on_progress: OnProgress = unwatched
    ) -> list[list[int]]:
        """The token ids of each source's best hypothesis."""
        return [found[0].tokens if found else [] for found in self.search(sources, on_progress)]

    def search(
        self,
        sources: Sequence[np.ndarray],
        on_progress: OnProgress = unwatched,
        first_line: int = 0,
    ) -> list[list[Hypothesis]]:
        """Each source's hypotheses, best first. A blank stays blank, and an over-long one is cut.

        A sample follows from the seed, its source and the number of its line.
        """
        side, longest = self._vocabulary.source, self._config.model.max_source_positions
        sources = [side.cut(source, longest) for source in sources]
        if not (count := self._samples):
            return self._run(sources, None, on_progress)
        seeds = [
            derive_seed(self._config.common.seed, line, sample, str(source.tolist()))
            for line, source in enumerate(sources, first_line)
            for sample in range(count)
        ]
        repeated = [source for source in sources for _ in range(count)]
        drawn = self._run(repeated, seeds, on_progress, count)
        return [
            sorted((h for own in drawn[first : first + count] for h in own), key=lambda h: -h.score)
            for first in range(0, len(drawn), count)
        ]

    def _run(
        self,
        sources: Sequence[np.ndarray],
        seeds: Sequence[int] | None,
        on_progress: OnProgress,
        copies: int = 1,
    ) -> list[list[Hypothesis]]:
        rules, sizes = self._rules, np.array([len(source) for source in sources])
        limits = rules.max_len_a * sizes + rules.max_len_b
        limits = limits.clip(max=self._config.model.max_target_positions - 1).astype(int)
        likely = np.minimum(limits, rules.min_len + 8 + 3 * sizes // 2)
        outputs = [[Hypothesis([], 0.0, [])] for _ in sources]
        left, broken, reported = sizes > self._vocabulary.source.blank, 0, 0
        # A search that outgrows its room gives sentences up. They get room for their limits next.
        for lengths in (likely, limits):
            request = partial(self._request, sources, seeds, limits, lengths)
            for results in self._batches.decode(sizes + rules.beam * (lengths + 1), left, request):
                for batch, found in results:
                    for index, hypotheses in zip(batch, found, strict=True):
                        if hypotheses is not None:
                            outputs[index], left[index] = hypotheses, False
                            broken += not hypotheses
                if broken and not self._in_training:
                    raise UserError(not_finite(self._config, broken))
                done = int((~left).sum()) // copies
                on_progress(done - reported)
                reported = done
        if broken:  # The run has yet to be saved, and may recover.
            log.warning(not_finite(self._config, broken))
        return outputs

    def _request(
        self,
        sources: Sequence[np.ndarray],
        seeds: Sequence[int] | None,
        limits: np.ndarray,
        lengths: np.ndarray,
        batch: np.ndarray,
    ) -> Request:
        own, budget = [sources[index] for index in batch], self._batches.budget
        room: float = len(own) * self._rules.beam * (int(lengths[batch].max()) + 1)
        if np.isfinite(budget):
            room = max(room, budget - len(own) * max(map(len, own)))
        search = partial(
            self._search,
            *(self._rules, self._vocabulary, limits[batch].tolist(), room),
            seeds=seeds and [seeds[index] for index in batch],
        )
        return Request(to_decode(own, self._vocabulary.start), search)


def to_decode(sources: Sequence[np.ndarray], start: int) -> Pairs:
    """A request's data. Its targets are never read."""
    return Pairs(sources, [source[-1:] for source in sources], start)


def not_finite(config: Config, sentences: int) -> str:
    remedy = "It has probably diverged; use an earlier checkpoint."
    if config.common.fp16:
        remedy = "Its values may be too large for --fp16; use --bf16 or neither."
    return f"the model gave scores that are not finite for {sentences} sentence(s). {remedy}"
