"""The probabilities of given targets. They are decoded, so any model or ensemble can do it."""

import math
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.errors import UserError
from pipetrain.inference.batches import Batches
from pipetrain.inference.probabilities import log_probs_in_runs
from pipetrain.inference.translator import OnProgress, not_finite, to_decode, unwatched
from pipetrain.models.task import Task
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.runtime.decoding import Logits, Request, Step
from pipetrain.runtime.engine import Engine


class Scored(NamedTuple):
    log_probs: list[list[float]]
    """Of each token of each target, in nats."""
    sums: dict[str, float]
    """The objective's, if there is one."""


class ForcedSearch:
    """It chooses the targets' tokens. The longest target comes first, so no row ever moves."""

    def __init__(
        self, vocabulary: Vocabulary, targets: Rows, objective: Objective | None, device: str
    ) -> None:
        self._vocabulary, self._objective = vocabulary, objective
        self._lengths = [len(target) for target in targets]
        padded = np.full((self._lengths[0] + 1, len(targets)), vocabulary.start)
        for column, target in enumerate(targets):
            padded[1 : len(target) + 1, column] = target
        self._tokens = torch.from_numpy(padded).to(device)  # [T + 1, B], from the start token on
        self._log_probs = torch.zeros(self._tokens[1:].shape, device=device)
        self._metrics = objective.metrics if objective else ()
        self._sums = torch.zeros(len(self._metrics), dtype=torch.float64, device=device)
        self._position, self._rows = 0, len(targets)
        self.result: Scored | None = None

    def first(self) -> Step:
        return self._step()

    def advance(self, logits: Logits) -> Step | None:
        labels = self._tokens[self._position + 1, : self._rows, None]
        found = self._log_probs[self._position, : self._rows, None]
        for own, log_probs in log_probs_in_runs(logits, labels, self._vocabulary.target.size):
            found[own] = log_probs[:, 0].gather(1, labels[own])
            if self._objective:
                self._sums += self._objective.sums(log_probs.transpose(0, 1), labels[own].T)
        self._position += 1
        self._rows = sum(length > self._position for length in self._lengths)
        if self._rows:
            return self._step()
        columns = zip(self._log_probs.T.tolist(), self._lengths, strict=True)
        sums = dict(zip(self._metrics, self._sums.tolist(), strict=True))
        self.result = Scored([column[:length] for column, length in columns], sums)
        return None

    def _step(self) -> Step:
        position, rows, device = self._position, self._rows, self._tokens.device
        return Step(
            position,
            self._tokens[position, :rows].clone(),
            torch.arange(rows, device=device),
            torch.ones(rows, 1, position + 1, dtype=torch.bool, device=device),
            torch.arange(position + 1, device=device),
            None,
        )


class Scorer:
    def __init__(self, task: Task, engine: Engine) -> None:
        self._task, self._batches = task, Batches(task.config.data, engine, beam=1)

    def score(
        self, sources: Rows, targets: Rows, on_progress: OnProgress = unwatched
    ) -> list[list[float] | None]:
        """Each token's log-probability; None for an over-long target. Such a source is cut."""
        return self._run(sources, targets, None, on_progress)[0]

    def loss(self, sources: Rows, targets: Rows) -> Meter:
        """The objective, for a model that has no forward pass."""
        started = time.perf_counter()
        meter = self._run(sources, targets, self._task.objective, unwatched)[1]
        meter.seconds = time.perf_counter() - started
        return meter

    def _run(
        self, sources: Rows, targets: Rows, objective: Objective | None, on_progress: OnProgress
    ) -> tuple[list[list[float] | None], Meter]:
        config, vocabulary = self._task.config, self._task.family.vocabulary
        sources = [vocabulary.source.cut(s, config.model.max_source_positions) for s in sources]
        targets = [vocabulary.target.cut(target, len(target)) for target in targets]
        lengths = np.array([len(target) for target in targets])
        costs = lengths + [len(source) for source in sources]

        def longest_first(batch: np.ndarray) -> np.ndarray:
            return batch[np.argsort(-lengths[batch], kind="stable")]

        def request(batch: np.ndarray) -> Request:
            order = longest_first(batch)
            search = partial(ForcedSearch, vocabulary, [targets[i] for i in order], objective)
            return Request(to_decode([sources[i] for i in order], vocabulary.start), search)

        found: list[list[float] | None] = [None] * len(targets)
        meter, fits = Meter(), lengths <= config.model.max_target_positions
        for results in self._batches.decode(costs, fits, request):
            for batch, scored in results:
                if broken := sum(not math.isfinite(sum(own)) for own in scored.log_probs):
                    raise UserError(not_finite(config, broken))
                for index, log_probs in zip(longest_first(batch), scored.log_probs, strict=True):
                    found[index] = log_probs
                meter.add(Meter(1, scored.sums, int(lengths[batch].sum()), len(batch)))
            on_progress(sum(len(batch) for batch, _ in results))
        return found, meter
