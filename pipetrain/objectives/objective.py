"""A loss that is a sum over target tokens, and so can be taken a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

Rows = Sequence[np.ndarray]
NO_LABEL = -100
"""A position with this label adds nothing to any sum. torch's losses ignore it too."""


class Objective(ABC):
    """It can be pickled. A subclass needs only `sums`."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "nll_loss")
    """Sums of nats, which are logged as bits for each target token. The first is minimised."""
    views: ClassVar[int] = 1
    """How many times the model sees each pair of a chunk in training. Validation has one view."""

    def expand(self, sources: Rows, targets: Rows) -> tuple[Rows, Rows]:
        """All the pairs of one view, then those of the next. A target keeps its length."""
        return [*sources] * self.views, [*targets] * self.views

    @abstractmethod
    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[metrics], from [views, N, vocab] and [views, N]."""

    def has_kernel(self, logits: Tensor) -> bool:
        """Whether `sums_and_slopes` takes these as they are, however many and in any precision."""
        return False

    def sums_and_slopes(
        self, logits: Tensor, labels: Tensor, weight: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """Also the gradient of `weight` times the loss by the logits, unless `weight` is None.

        It may overwrite the logits.
        """
        if weight is None:
            return self.sums(logits, labels), None
        with torch.enable_grad():
            sums = self.sums(logits.requires_grad_(), labels)
            (slopes,) = torch.autograd.grad(weight * sums[0], logits)
        return sums.detach(), slopes
