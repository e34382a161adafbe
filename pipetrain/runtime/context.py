"""What a block's module is told about the call that it is in."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipetrain.planning.blocks import derive_seed


@dataclass
class Context:
    data: Any = None
    """The chunk's data, on this block's device."""
    seed: int = 0
    """Of the chunk and the block, so that a recomputation or another split draws the same."""
    recomputing: bool = False
    """This call repeats an earlier one, and must not repeat its side effects."""
    loss_scale: float = 1.0
    """A call with gradients on is followed by one backward pass, which starts from this."""
    dtype: torch.dtype | None = None
    casts: dict[Tensor, Tensor] = field(default_factory=dict)
    draws: int = 0

    def next_seed(self) -> int:
        """A seed for each place in the block that draws random numbers."""
        self.draws += 1
        return derive_seed(self.seed, self.draws)

    def cast(self, weight: Tensor) -> Tensor:
        """The weight in the precision to compute in; converted once for all chunks of a step."""
        if self.dtype is None:
            return weight
        if weight not in self.casts:
            self.casts[weight] = weight.detach().to(self.dtype)
        return self.casts[weight]
