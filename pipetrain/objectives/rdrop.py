"""R-Drop (Liang et al., 2021): two passes with different dropout masks should agree."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.operators.losses import Coefficients


@dataclass(frozen=True)
class RDrop(SmoothedCrossEntropy):
    """As in fairseq, the loss is that of both passes plus `alpha` times their divergence.

    The divergence is the mean of the KL divergences in both directions. `nll_loss` is the mean of
    the passes, so that it still gives a perplexity.
    """

    alpha: float = field(kw_only=True)
    start_epoch: int = field(default=1, kw_only=True)

    metrics = ("loss", "nll_loss", "rdrop_kl_loss")
    views = 2

    def expands_in(self, epoch: int) -> bool:
        return epoch >= self.start_epoch

    def _coefficients(self, vocab: int) -> Coefficients:
        return *super()._coefficients(vocab)[:2], self.alpha

    def _metrics(self, terms: Tensor, logits: Tensor) -> Tensor:
        (loss, nll), divergence = super()._metrics(terms, logits), terms[2]
        return torch.stack([loss + self.alpha * divergence, nll / len(logits), divergence])
