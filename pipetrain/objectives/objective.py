"""The two kinds of objective: a sum over target tokens, or a function of sentences' scores."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from pipetrain import operators as ops
from pipetrain.objectives.comparison import Comparison
from pipetrain.operators.losses import NO_LABEL, differentiate_in_place
from pipetrain.runtime.context import Context

Rows = Sequence[np.ndarray]
"""Sentences as token ids."""


class LabelledChunk(Protocol):
    """What an objective reads of a chunk's data."""

    @property
    def target(self) -> ops.Packed: ...

    @property
    def labels(self) -> Tensor: ...

    @property
    def views(self) -> int: ...

    @property
    def comparison(self) -> Comparison | None: ...


class Objective:
    """A loss that is a sum over target tokens. Picklable. A subclass needs only `sums`."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "nll_loss")
    """Sums of nats, which are logged as bits for each target token. The first is minimised."""
    pair_metrics: ClassVar[tuple[str, ...]] = ()
    """Those of the metrics that are logged as they are, for each pair. They need a `Comparison`."""
    needs_reference: ClassVar[bool] = False
    """Whether a chunk's `Comparison` has the margins of the starting model."""
    views: ClassVar[int] = 1
    """How many times the model sees each pair of a chunk in training. Validation has one view."""

    def expands_in(self, epoch: int) -> bool:
        """Return whether this epoch of training has all `views`, and not one as in validation."""
        return True

    def expand(self, sources: Rows, targets: Rows) -> tuple[Rows, Rows]:
        """Return all the pairs of one view, then those of the next. A target keeps its length."""
        return [*sources] * self.views, [*targets] * self.views

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [metrics] for some positions, from [views, N, vocab] and [views, N]."""
        raise NotImplementedError

    def sums_and_grad(self, logits: Tensor, labels: Tensor, scale: float | None) -> Tensor:
        """Return `sums`. With a scale, overwrite the logits with the scaled loss's gradient."""

        def sums_and_loss(piece: Tensor, rows: slice) -> tuple[Tensor, Tensor | None]:
            sums = self.sums(piece, labels[:, rows])
            return sums, None if scale is None else scale * sums[0]

        return differentiate_in_place(logits, sums_and_loss, needs_grad=scale is not None)

    def sentence_sums(self, log_probs: Tensor, lengths: Tensor) -> Tensor:
        """Return what whole sentences add to the metrics, which is nothing for this kind."""
        return log_probs.new_zeros(len(self.metrics))

    def compute(
        self, logits: ops.Projection | Tensor, chunk: LabelledChunk, context: Context
    ) -> Tensor:
        """Return a chunk's [metrics], from the logits of its packed target tokens."""
        return ops.projected_loss(logits, chunk.labels.view(chunk.views, -1), self, context)


class SentenceObjective(Objective):
    """A loss that depends on whole sentences' scores, as preference losses do.

    All sentences of a chunk are scored first, and the loss then gives each one's tokens a weight.
    A subclass needs only `sentence_sums`. Its `expand` may give each view targets of any length.
    """

    def sentence_sums(self, log_probs: Tensor, lengths: Tensor) -> Tensor:
        """Return [metrics], from each target's log-probability and length, both [views, pairs]."""
        raise NotImplementedError

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return what single tokens add to the metrics, which is nothing for this kind."""
        return logits.new_zeros(len(self.metrics))

    def compute(
        self, logits: ops.Projection | Tensor, chunk: LabelledChunk, context: Context
    ) -> Tensor:
        """Score the sentences, and return `sentence_sums` of their scores."""
        log_probs = self.sentence_log_probs(logits, chunk, context)
        lengths = chunk.target.pad(chunk.labels != NO_LABEL).sum(1).view(chunk.views, -1)
        return self.sentence_sums(log_probs, lengths).to(torch.float64)

    def sentence_log_probs(
        self, logits: ops.Projection | Tensor, chunk: LabelledChunk, context: Context
    ) -> Tensor:
        """Return each target's log-probability, as [views, pairs]."""
        log_probs = ops.label_log_probs(logits, chunk.labels, context)
        return chunk.target.pad(log_probs).sum(1).view(chunk.views, -1)
