"""CPO (Xu et al., 2024) and DPO (Rafailov et al., 2023): prefer each target to a rejected one."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain import operators as ops
from pipetrain.objectives.objective import LabelledChunk, SentenceObjective
from pipetrain.runtime.context import Context


@dataclass(frozen=True)
class PreferenceObjective(SentenceObjective):
    """The sigmoid loss on `beta` times a pair's margin, and `nll_weight` times its target's loss.

    A margin is the target's log-probability less the rejected translation's. As in TRL, the first
    term is a mean over an update's pairs, and the second a mean over its target tokens.
    """

    beta: float

    nll_weight: ClassVar[float] = 0.0
    pair_metrics = ("reward_accuracy", "reward_margin")
    metrics = ("loss", "nll_loss", *pair_metrics)

    def sentence_sums(self, log_probs: Tensor, lengths: Tensor) -> Tensor:
        """Return the metrics of pairs without a rejected translation: the targets' own loss."""
        nll = -log_probs[0].sum()
        return torch.stack([nll, nll, torch.zeros_like(nll), torch.zeros_like(nll)])

    def compute(
        self, logits: ops.Projection | Tensor, chunk: LabelledChunk, context: Context
    ) -> Tensor:
        """Return [metrics]. If the chunk asks for the margins, each metric's place has those."""
        if (comparison := chunk.comparison) is None:
            return super().compute(logits, chunk, context)
        chosen, rejected = self.sentence_log_probs(logits, chunk, context).double()
        margins = chosen - rejected
        if comparison.wants_margins:
            return margins.expand(len(self.metrics), -1)
        if comparison.reference is not None:
            margins = margins - torch.as_tensor(comparison.reference)
        rewards, nll = self.beta * margins, -chosen.sum()
        loss = self.nll_weight * nll - comparison.tokens_per_pair * F.logsigmoid(rewards).sum()
        return torch.stack([loss, nll, (rewards > 0).sum(dtype=loss.dtype), rewards.sum()])


class CPO(PreferenceObjective):
    """Contrastive preference optimisation. The target's own loss keeps it likely."""

    nll_weight = 1.0


class DPO(PreferenceObjective):
    """Direct preference optimisation. A margin counts from the one that the starting model gave."""

    needs_reference = True
