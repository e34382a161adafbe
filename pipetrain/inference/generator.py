"""Generates token ids for any number of sources, by beam search, by sampling or by MBR."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipetrain.errors import UserError
from pipetrain.inference.batches import DecodingBatcher
from pipetrain.inference.beam import BeamSearch, Hypothesis
from pipetrain.inference.mbr import MbrRanker
from pipetrain.inference.pretrained_search import PretrainedSearch
from pipetrain.models.task import Task
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.decoding import DecodeRequest
from pipetrain.runtime.engine import Engine
from pipetrain.schema import Config, GenerationConfig

log = logging.getLogger(__name__)

_END_IS_LIKELY = math.log(0.5)
_MOST_SAMPLES = 1 << 14  # So many are held at once, before the best are chosen.

OnProgress = Callable[[int], object]
"""A callback that takes the number of sentences done since its last call."""


def ignore_progress(sentences: int) -> None:
    """Ignore progress. This is the default `OnProgress`."""


class SequenceGenerator:
    """Runs searches on an engine, from source ids to hypotheses, within the length limits."""

    def __init__(self, task: Task, engine: Engine, chunk_tokens: float | None = None) -> None:
        """In training, `chunk_tokens` keeps decoding within the memory that an update needs."""
        self._config, self._vocabulary = task.config, task.family.vocabulary
        self._family = task.family
        self._in_training, generation = chunk_tokens is not None, task.config.generation
        # Each sample is a sentence of its own, with a beam of one.
        self._samples = (generation.mbr or generation.nbest) if generation.sampling else 0
        self._generation = replace(generation, beam=1) if self._samples else generation
        self._mbr = MbrRanker(task) if generation.mbr else None
        self._make_search: Callable[..., BeamSearch] = BeamSearch
        self._pretrained = task.config.model.origin.huggingface
        if self._pretrained:
            self._make_search = partial(PretrainedSearch, self._pretrained)
        beam = self._generation.beam
        self._batcher = DecodingBatcher(task, engine, beam, chunk_tokens)

    def search(
        self,
        sources: Sequence[np.ndarray],
        on_progress: OnProgress = ignore_progress,
        places: Sequence[int | str] | None = None,
        ranked: bool = True,
        extended: bool = False,
    ) -> list[list[Hypothesis]]:
        """Return each source's hypotheses, best first. A source that is too long is cut.

        A sample follows from the seed, its source and its place, such as the number of its line.
        Without `ranked`, samples stay in the order in which they are drawn, but --mbr always ranks
        them. With `extended`, the length limit is at least one that hardly any translation reaches.
        """
        if not sources:
            return []
        sources = list(map(self._truncate, sources))
        if not self._samples:
            return self._run(sources, None, on_progress, extended)
        places, at_once = places or range(len(sources)), _MOST_SAMPLES // self._samples
        blocks = [slice(first, first + at_once) for first in range(0, len(sources), at_once)]
        return [
            self._choose(samples, ranked)
            for block in blocks
            for samples in self._sample(sources[block], places[block], on_progress, extended)
        ]

    def is_cut(
        self, source: np.ndarray, hypotheses: Sequence[Hypothesis], extended: bool = False
    ) -> bool:
        """Return whether the length limit has ended the first hypothesis, and not the model."""
        if not (hypotheses and hypotheses[0].tokens):
            return False
        tokens, _, log_probs = hypotheses[0]
        if not self._pretrained and log_probs[-1] >= _END_IS_LIKELY:
            return False
        limit = length_limits(self._config, self._text_size(source), extended)
        if self._pretrained:  # A pretrained model's limit counts the end token.
            was_forced = self._pretrained.forces_end or tokens[-1] not in self._vocabulary.ends
            return bool(len(tokens) >= limit and was_forced)
        return bool(len(tokens) > limit)

    def can_extend(self, source: np.ndarray) -> bool:
        """Return whether an `extended` search would have a longer limit for this source."""
        size = self._text_size(source)
        usual = length_limits(self._config, size, extended=False)
        return bool(length_limits(self._config, size, extended=True) > usual)

    def _text_size(self, source: np.ndarray) -> int:
        """Return the length of a source that a translation's length limit follows."""
        return max(0, len(self._truncate(source)) - self._family.template_length)

    def _truncate(self, source: np.ndarray) -> np.ndarray:
        """Return the ids of a source that the model reads."""
        return self._vocabulary.source.truncate(source, self._config.model.max_source_positions)

    def _sample(
        self,
        sources: Sequence[np.ndarray],
        places: Sequence[int | str],
        on_progress: OnProgress,
        extended: bool,
    ) -> list[list[Hypothesis]]:
        """Return each source's samples, in the order in which they are drawn."""
        count = self._samples
        seeds = [
            derive_seed(self._config.common.seed, place, sample, str(source.tolist()))
            for place, source in zip(places, sources, strict=True)
            for sample in range(count)
        ]
        repeated = [source for source in sources for _ in range(count)]
        outputs = self._run(repeated, seeds, on_progress, extended)
        return [
            [sample for hypotheses in outputs[first : first + count] for sample in hypotheses]
            for first in range(0, len(outputs), count)
        ]

    def _choose(self, samples: list[Hypothesis], ranked: bool) -> list[Hypothesis]:
        """Return those of one source's samples that are written, in their order."""
        if self._mbr:
            return self._mbr.best(samples)
        return sorted(samples, key=lambda sample: -sample.score) if ranked else samples

    def _run(
        self,
        sources: Sequence[np.ndarray],
        seeds: Sequence[int] | None,
        on_progress: OnProgress,
        extended: bool,
    ) -> list[list[Hypothesis]]:
        """Search for each source's hypotheses. Progress counts a sentence's samples as one."""
        generation, sizes = self._generation, np.array([len(source) for source in sources])
        text_sizes = np.array(list(map(self._text_size, sources)))
        limits = length_limits(self._config, text_sizes, extended)
        outputs = [[Hypothesis([], 0.0, [])] for _ in sources]
        pending, nonfinite, reported = sizes > self._vocabulary.source.empty_length, 0, 0
        # The first pass has cache room for likely lengths. The second takes those that outgrew it.
        for lengths in (likely_lengths(generation, text_sizes, limits), limits):
            request = partial(self._request, sources, seeds, limits, lengths)
            costs = cached_tokens(sizes, generation.beam, lengths)
            for results in self._batcher.decode(costs, sizes, pending, request):
                for batch, searched in results:
                    for index, hypotheses in zip(batch, searched, strict=True):
                        if hypotheses is not None:
                            outputs[index], pending[index] = hypotheses, False
                            nonfinite += not hypotheses
                if nonfinite and not self._in_training:
                    raise UserError(nonfinite_scores_message(self._config, nonfinite))
                done = int((~pending).sum()) // max(1, self._samples)
                on_progress(done - reported)
                reported = done
        if nonfinite:  # The run has yet to be saved, and may recover.
            log.warning(nonfinite_scores_message(self._config, nonfinite))
        return outputs

    def _request(
        self,
        sources: Sequence[np.ndarray],
        seeds: Sequence[int] | None,
        limits: np.ndarray,
        lengths: np.ndarray,
        batch: np.ndarray,
    ) -> DecodeRequest:
        """Return the request for one batch of indices, with cache room for the `lengths`."""
        selected, budget = [sources[index] for index in batch], self._batcher.limits.tokens
        room: float = len(selected) * self._generation.beam * (int(lengths[batch].max()) + 1)
        if np.isfinite(budget):
            room = max(room, budget - len(selected) * max(map(len, selected)))
        seeds = [seeds[index] for index in batch] if seeds else None
        max_lengths = limits[batch].tolist()
        arguments = self._generation, self._vocabulary, max_lengths, room
        prompts = self._family.prompts(selected)
        search = partial(self._make_search, *arguments, seeds=seeds, prompts=prompts)
        return DecodeRequest(self._family.prefill_data(selected), search)


def length_limits(config: Config, sizes: np.ndarray | int, extended: bool) -> np.ndarray:
    """Return the most target tokens for sources of these sizes."""
    limits = config.generation.max_len_a * np.asarray(sizes) + config.generation.max_len_b
    if extended:
        limits = np.maximum(limits, 3 * sizes + 10)
    return np.minimum(limits, config.model.max_target_positions - 1).astype(int)


def likely_lengths(config: GenerationConfig, sizes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return lengths that few translations of sources of these sizes exceed."""
    return np.minimum(limits, config.min_len + 8 + 3 * sizes // 2)


def cached_tokens(sizes: np.ndarray, beam: int, lengths: np.ndarray) -> np.ndarray:
    """Return the tokens of each source, and of its hypotheses once they have these lengths."""
    return sizes + beam * (lengths + 1)


def nonfinite_scores_message(config: Config, sentences: int) -> str:
    """Return the message for sentences whose scores are not finite."""
    remedy = "It has probably diverged; use an earlier checkpoint."
    if config.common.fp16:
        remedy = "Its values may be too large for --fp16; use --bf16 or neither."
    return f"the model gave scores that are not finite for {sentences} sentence(s). {remedy}"
