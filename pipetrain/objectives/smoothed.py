"""Label-smoothed cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain import kernels
from pipetrain.kernels.losses import cross_entropy
from pipetrain.objectives.objective import NO_LABEL, Objective


@dataclass(frozen=True)
class SmoothedCrossEntropy(Objective):
    smoothing: float
    over_all: bool = False
    """torch and transformers spread it over every token, and fairseq over the wrong ones."""

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probs, counts = logits.log_softmax(-1), labels != NO_LABEL
        picked = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        nll, spread = (-terms.where(counts, 0).sum() for terms in (picked, log_probs.sum(-1)))
        return self._combine(nll, spread, logits.shape[-1])

    def has_kernel(self, logits: Tensor) -> bool:
        return kernels.takes(logits) and logits.is_contiguous()

    def by_kernel(
        self, logits: Tensor, labels: Tensor, weight: float | None, alpha: float = 0
    ) -> tuple[Tensor, Tensor]:
        """The sums of all views, and their divergence. The slopes include `alpha` times that."""
        vocab = logits.shape[-1]
        nll, spread, divergence = cross_entropy(
            logits, labels[0], weight, self._shares(vocab), alpha
        )
        return self._combine(nll, spread, vocab), divergence

    def sums_and_slopes(
        self, logits: Tensor, labels: Tensor, weight: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """One buffer goes from logits to slopes in place, with a single exponential."""
        if self.has_kernel(logits):
            return self.by_kernel(logits, labels, weight)[0], None if weight is None else logits
        vocab, values, wanted = logits.shape[-1], logits[0], labels[0, :, None]
        counts, wanted = wanted != NO_LABEL, wanted.clamp(min=0)
        values.sub_(values.amax(1, keepdim=True))
        picked, total = values.gather(1, wanted), values.sum(1, keepdim=True)
        norm = values.exp_().sum(1, keepdim=True)
        log_norm = norm.log()
        terms = torch.cat([log_norm - picked, vocab * log_norm - total], 1)
        nll, spread = terms.mul_(counts).sum(0, dtype=torch.float64)
        sums = self._combine(nll, spread, vocab)
        if weight is None:
            return sums, None
        right, each = self._shares(vocab)
        counts = counts.to(values.dtype)
        values.mul_(weight / norm * counts).sub_(each * weight * counts)
        values.scatter_add_(1, wanted, -right * weight * counts)
        return sums, logits

    def _shares(self, vocab: int) -> tuple[float, float]:
        """Of the right token and of every token."""
        if self.over_all:
            return 1 - self.smoothing, self.smoothing / vocab
        each = self.smoothing / (vocab - 1)
        return 1 - self.smoothing - each, each

    def _combine(self, nll: Tensor, spread: Tensor, vocab: int) -> Tensor:
        right, each = self._shares(vocab)
        return torch.stack([right * nll + each * spread if self.smoothing else nll, nll])
