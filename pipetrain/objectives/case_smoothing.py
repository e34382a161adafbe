"""Label smoothing that stays within the label's case.

Plain smoothing asks for probability on tokens in capitals. Where those are tied to ordinary tokens,
it lands on the twins of likely words, which sampling then picks.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.rdrop import RDrop
from pipetrain.operators.losses import NO_LABEL


@dataclass(frozen=True)
class CaseSmoothed(SmoothedCrossEntropy):
    """Smooths a label in capitals over `capitals`, and any other over the other tokens.

    That differs from plain smoothing by a term that is linear in the logits.
    """

    capitals: tuple[int, ...] = field(kw_only=True, repr=False)
    _tables: dict = field(default_factory=dict, init=False, compare=False, repr=False)

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        cases, shifts = self._cases_and_shifts(logits, labels)
        return _add_to_loss(super().sums(logits, labels), _term(logits, cases, shifts))

    def sums_and_grad(self, logits: Tensor, labels: Tensor, scale: float | None) -> Tensor:
        cases, shifts = self._cases_and_shifts(logits, labels)
        term, sums = _term(logits, cases, shifts), super().sums_and_grad(logits, labels, scale)
        if scale is not None:
            logits.view(-1, logits.shape[-1]).addmm_(cases, shifts, alpha=scale)
        return _add_to_loss(sums, term)

    def _cases_and_shifts(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels' cases, one-hot in [N, 2], and each case's shift, [2, vocab]."""
        key, vocab = (logits.device, logits.dtype), logits.shape[-1]
        if key not in self._tables:
            case = torch.zeros(vocab, dtype=torch.long).index_fill(
                0, torch.tensor(self.capitals), 1
            )
            members = F.one_hot(case, 2).double()
            shifts = self._coefficients(vocab)[1] * (1 - vocab * members / members.sum(0))
            self._tables[key] = members.to(*key), shifts.T.contiguous().to(*key)
        members, shifts = self._tables[key]
        labels = labels.flatten()
        return members[labels.clamp(min=0)] * (labels != NO_LABEL)[:, None], shifts


@dataclass(frozen=True)
class CaseSmoothedRDrop(CaseSmoothed, RDrop):
    """R-Drop with that smoothing."""


def _term(logits: Tensor, cases: Tensor, shifts: Tensor) -> Tensor:
    """Sum each position's product with the shift of its label's case."""
    # On a CPU, the product is over twice as fast with the two rows on the left.
    return (shifts @ logits.flatten(0, 1).T * cases.T).sum(dtype=torch.float64)


def _add_to_loss(sums: Tensor, term: Tensor) -> Tensor:
    return sums + F.pad(term.to(sums.dtype)[None], (0, len(sums) - 1))
