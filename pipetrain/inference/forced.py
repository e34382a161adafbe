"""Scoring given targets by forced decoding, which any model or ensemble can do."""

import math
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.errors import UserError
from pipetrain.inference.batches import DecodingBatcher
from pipetrain.inference.generator import OnProgress, ignore_progress, nonfinite_scores_message
from pipetrain.inference.probabilities import sliced_logits, to_log_probs
from pipetrain.models.task import Task
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.runtime.decoding import Choice, DecodeRequest, Logits
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.transfers import to_device, to_host


class Scored(NamedTuple):
    """The result of a forced search."""

    log_probs: list[list[float]]
    """The log-probability of each token of each target, in nats."""
    sums: dict[str, float]
    """The objective's metrics, if there is an objective."""


class ForcedSearch:
    """A search that chooses the tokens of given targets, which are sorted longest first."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_lengths: list[int],
        targets: Rows,
        objective: Objective | None,
        device: str,
    ) -> None:
        self._last_positions = np.array(prompt_lengths, np.int64) - 1
        self._vocabulary, self._objective = vocabulary, objective
        self._lengths = [len(target) for target in targets]
        padded = np.zeros((self._lengths[0], len(targets)), np.int64)
        for column, target in enumerate(targets):
            padded[: len(target), column] = target
        self._targets, self._labels = padded, to_device(padded, device)  # [T, B]
        self._log_probs = torch.zeros(self._labels.shape, device=device)
        self._metrics = objective.metrics if objective else ()
        self._sums = torch.zeros(len(self._metrics), dtype=torch.float64, device=device)
        self._position, self._unfinished = 0, len(targets)
        self.result: Scored | None = None

    def advance(self, logits: Logits) -> Choice | None:
        """Note the probability of each target's next token, and choose that token."""
        labels = self._labels[self._position, : self._unfinished, None]
        of_labels = self._log_probs[self._position, : self._unfinished, None]
        for rows, values in sliced_logits(logits, labels, self._vocabulary.target.size):
            log_probs = to_log_probs(values)
            of_labels[rows] = log_probs.gather(1, labels[rows])
            if self._objective:
                self._sums += self._objective.sums(log_probs[None], labels[rows].T)
        self._position += 1
        self._unfinished = sum(length > self._position for length in self._lengths)
        if not self._unfinished:
            self._finish()
            return None
        sentences = np.arange(self._unfinished)
        tokens = self._targets[self._position - 1, : self._unfinished]
        positions = self._last_positions[: self._unfinished] + self._position
        return Choice(tokens, sentences, positions, sentences)

    def _finish(self) -> None:
        """Add what the objective makes of whole sentences, and set the result."""
        if self._objective:
            lengths = to_device(np.array([self._lengths]), self._sums.device)
            self._sums += self._objective.sentence_sums(self._log_probs.sum(0)[None], lengths)
        log_probs, totals = to_host(self._log_probs, self._sums)
        columns = zip(log_probs.T.tolist(), self._lengths, strict=True)
        sums = dict(zip(self._metrics, totals.tolist(), strict=True))
        self.result = Scored([column[:length] for column, length in columns], sums)


class Scorer:
    """Scores given translations with a model on its lanes."""

    def __init__(self, task: Task, engine: Engine) -> None:
        self._task, self._batcher = task, DecodingBatcher(task, engine, beam=1)

    def score(
        self, sources: Rows, targets: Rows, on_progress: OnProgress = ignore_progress
    ) -> list[list[float] | None]:
        """Return each token's log-probability, or None for a target that is too long.

        A source that is too long is cut.
        """
        return self._run(sources, targets, None, on_progress)[0]

    def loss(self, sources: Rows, targets: Rows) -> Meter:
        """Measure the objective by decoding, for an ensemble, which has no forward pass."""
        started = time.perf_counter()
        meter = self._run(sources, targets, self._task.objective, ignore_progress)[1]
        meter.seconds = time.perf_counter() - started
        return meter

    def _run(
        self, sources: Rows, targets: Rows, objective: Objective | None, on_progress: OnProgress
    ) -> tuple[list[list[float] | None], Meter]:
        """Decode the targets in batches, and return their log-probabilities and the sums."""
        config, family = self._task.config, self._task.family
        vocabulary = family.vocabulary
        sources = [
            vocabulary.source.truncate(s, config.model.max_source_positions) for s in sources
        ]
        # No target is cut: this only drops the masked token.
        targets = [vocabulary.target.truncate(target, len(target)) for target in targets]
        lengths = np.array([len(target) for target in targets])
        sizes = np.array([len(source) for source in sources])

        def longest_first(batch: np.ndarray) -> np.ndarray:
            return batch[np.argsort(-lengths[batch], kind="stable")]

        def request(batch: np.ndarray) -> DecodeRequest:
            order = longest_first(batch)
            selected, forced = [sources[i] for i in order], [targets[i] for i in order]
            prompt_lengths = list(map(len, family.prompts(selected)))
            search = partial(ForcedSearch, vocabulary, prompt_lengths, forced, objective)
            return DecodeRequest(family.prefill_data(selected), search)

        scores: list[list[float] | None] = [None] * len(targets)
        meter, fits = Meter(), lengths <= config.model.max_target_positions
        for results in self._batcher.decode(sizes + lengths, sizes, fits, request):
            for batch, scored in results:
                if broken := sum(not math.isfinite(sum(row)) for row in scored.log_probs):
                    raise UserError(nonfinite_scores_message(config, broken))
                for index, log_probs in zip(longest_first(batch), scored.log_probs, strict=True):
                    scores[index] = log_probs
                meter.add(Meter(1, scored.sums, int(lengths[batch].sum()), len(batch)))
            on_progress(sum(len(batch) for batch, _ in results))
        return scores, meter
