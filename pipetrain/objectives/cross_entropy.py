"""Label-smoothed cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain import operators as ops
from pipetrain.objectives.objective import Objective
from pipetrain.operators.losses import Coefficients, cross_entropy_terms


@dataclass(frozen=True)
class SmoothedCrossEntropy(Objective):
    """The default objective. Its metrics are the smoothed loss and the plain one."""

    smoothing: float
    over_all: bool = False
    """Spread the smoothing over every token, as torch does. fairseq leaves out the right one."""

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._metrics(cross_entropy_terms(logits, labels).sum(1), logits)

    def sums_and_grad(self, logits: Tensor, labels: Tensor, scale: float | None) -> Tensor:
        """Do as the base class does, by the `cross_entropy` operator and without autograd."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        scales = None if scale is None else logits.new_full(labels.shape[1:], scale, dtype=dtype)
        terms = ops.cross_entropy(logits, labels, self._coefficients(logits.shape[-1]), scales)
        return self._metrics(terms, logits)

    def _coefficients(self, vocab: int) -> Coefficients:
        """Return the weights of the label, of every token, and of R-Drop's divergence."""
        if self.over_all:
            return 1 - self.smoothing, self.smoothing / vocab, 0.0
        each = self.smoothing / (vocab - 1)
        return 1 - self.smoothing - each, each, 0.0

    def _metrics(self, terms: Tensor, logits: Tensor) -> Tensor:
        """Combine the three sums of `cross_entropy_terms` into the metrics."""
        of_label, of_each, _ = self._coefficients(logits.shape[-1])
        nll, smoothing, _ = terms
        return torch.stack([of_label * nll + of_each * smoothing if self.smoothing else nll, nll])
