"""Translating any number of sentences: length limits, blank lines and samples."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipetrain.errors import UserError
from pipetrain.inference.batches import Batches
from pipetrain.inference.beam import BeamSearch, Hypothesis
from pipetrain.inference.pretrained_search import PretrainedSearch
from pipetrain.models.pairs import Pairs
from pipetrain.models.task import Task
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.decoding import Request
from pipetrain.runtime.engine import Engine
from pipetrain.schema import Config
from pipetrain.schema.pretrained import Pretrained

log = logging.getLogger(__name__)

_END_IS_LIKELY = math.log(0.5)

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
        pretrained = task.config.model.pretrained
        self._pretrained = Pretrained.parse(pretrained) if pretrained else None
        if self._pretrained:
            self._search = partial(PretrainedSearch, self._pretrained)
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
        places: Sequence[int | str] | None = None,
        ranked: bool = True,
        extended: bool = False,
    ) -> list[list[Hypothesis]]:
        """Return each source's hypotheses, best first. A source that is too long is cut.

        A sample follows from the seed, its source and its place, such as the number of its line.
        Without `ranked`, samples stay in the order in which they are drawn. With `extended`, the
        length limit is at least one that hardly any translation reaches.
        """
        if not sources:
            return []
        sources = list(map(self._readable_part, sources))
        if not (count := self._samples):
            return self._run(sources, None, on_progress, extended)
        seeds = [
            derive_seed(self._config.common.seed, place, sample, str(source.tolist()))
            for place, source in zip(places or range(len(sources)), sources, strict=True)
            for sample in range(count)
        ]
        repeated = [source for source in sources for _ in range(count)]
        drawn = self._run(repeated, seeds, on_progress, extended, count)
        samples = [
            [sample for hypotheses in drawn[first : first + count] for sample in hypotheses]
            for first in range(0, len(drawn), count)
        ]
        return [sorted(some, key=lambda h: -h.score) for some in samples] if ranked else samples

    def is_cut(
        self, source: np.ndarray, hypotheses: Sequence[Hypothesis], extended: bool = False
    ) -> bool:
        """Return whether the length limit has ended the first hypothesis, and not the model."""
        if not (hypotheses and hypotheses[0].tokens):
            return False
        tokens, _, log_probs = hypotheses[0]
        limit = self._limits(len(self._readable_part(source)), extended)
        if self._pretrained:  # Its limit counts the end token.
            was_forced = self._pretrained.forces_end or tokens[-1] != self._vocabulary.end
            return bool(len(tokens) >= limit and was_forced)
        return bool(len(tokens) > limit and log_probs[-1] < _END_IS_LIKELY)

    def can_extend(self, source: np.ndarray) -> bool:
        size = len(self._readable_part(source))
        return bool(self._limits(size, extended=True) > self._limits(size, extended=False))

    def _readable_part(self, source: np.ndarray) -> np.ndarray:
        return self._vocabulary.source.cut(source, self._config.model.max_source_positions)

    def _limits(self, sizes: np.ndarray | int, extended: bool) -> np.ndarray:
        limits = self._rules.max_len_a * np.asarray(sizes) + self._rules.max_len_b
        if extended:
            limits = np.maximum(limits, 3 * sizes + 10)
        return np.minimum(limits, self._config.model.max_target_positions - 1).astype(int)

    def _run(
        self,
        sources: Sequence[np.ndarray],
        seeds: Sequence[int] | None,
        on_progress: OnProgress,
        extended: bool,
        copies: int = 1,
    ) -> list[list[Hypothesis]]:
        rules, sizes = self._rules, np.array([len(source) for source in sources])
        limits = self._limits(sizes, extended)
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
