"""R-Drop (Liang et al., 2021): two passes with different dropout masks should agree."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.objectives.objective import NO_LABEL, Objective
from pipetrain.objectives.smoothed import SmoothedCrossEntropy


@dataclass(frozen=True)
class RDrop(Objective):
    """As in fairseq, the loss is that of both passes plus `alpha` times their divergence.

    The divergence is the mean of Kullback and Leibler's in both directions. `nll_loss` is the mean
    of the passes, so that it still gives a perplexity.
    """

    each: SmoothedCrossEntropy
    alpha: float

    metrics = ("loss", "nll_loss", "rdrop_kl_loss")
    views = 2

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        first, last = log_probs[0], log_probs[-1]  # Validation has one pass.
        gaps = ((first.exp() - last.exp()) * (first - last)).sum(-1) / 2
        divergence = gaps.where(labels[0] != NO_LABEL, 0).sum()
        return self._combine(self.each.sums(logits, labels), divergence, len(logits))

    def has_kernel(self, logits: Tensor) -> bool:
        return self.each.has_kernel(logits)

    def sums_and_slopes(
        self, logits: Tensor, labels: Tensor, weight: float | None
    ) -> tuple[Tensor, Tensor | None]:
        if not self.has_kernel(logits):
            return super().sums_and_slopes(logits, labels, weight)
        found = self.each.by_kernel(logits, labels, weight, self.alpha)
        return self._combine(*found, len(logits)), None if weight is None else logits

    def _combine(self, of_passes: Tensor, divergence: Tensor, passes: int) -> Tensor:
        loss, nll = of_passes
        return torch.stack([loss + self.alpha * divergence, nll / passes, divergence])
