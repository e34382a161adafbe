"""What a preference loss needs to know of a batch or a chunk, beside its tokens."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    """Goes with pairs that have two views: the targets, and then the rejected translations."""

    tokens_per_pair: float = 1.0
    """The mean over the whole update, or over the validation set.

    Summed losses are divided by the target tokens, so with this weight a term is a mean over pairs.
    """
    reference: np.ndarray | Tensor | None = None
    """Each pair's margin under the starting model, if the objective needs it."""
    wants_margins: bool = False
    """Asks for each pair's margin in the place of the metrics."""

    def select(self, pairs: slice) -> "Comparison":
        """Return the comparison of some of the pairs."""
        return self if self.reference is None else replace(self, reference=self.reference[pairs])

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Comparison":
        """Copy the reference to a device."""
        if self.reference is None:
            return self
        reference = torch.as_tensor(self.reference).to(device, non_blocking=non_blocking)
        return replace(self, reference=reference)
