"""What a lane asks of an optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from pipetrain.planning.blocks import Shape

Slots = Mapping[str, Tensor]
"""An optimiser's state for one weight."""


@dataclass(frozen=True)
class OptimizerStep:
    number: int
    """Counted from 1."""
    lr: float
    divisor: float
    """Gradients are divided by this first: tokens, loss scale and clipping in one number."""


class Optimizer(Protocol):
    """Settings that can be pickled. Each lane makes and keeps the slots of its own weights."""

    def slots(self, weight: Tensor, parts: int) -> Mapping[str, Shape]:
        """They start as zeros, and are saved as `SLOT/NAME`. See `stacked_parts` for `parts`."""

    def step(self, weights: Sequence[Tensor], slots: Sequence[Slots], step: OptimizerStep) -> None:
        """Change the weights and slots in place. Each weight's `.grad` may be changed too."""


def stacked_parts(module: nn.Module) -> dict[Tensor, int]:
    """How many equal matrices or vectors each weight stacks, such as queries, keys and values.

    A layer says so for its own weights, in an attribute of this name.
    """
    return {
        weight: getattr(layer, "stacked_parts", 1)
        for layer in module.modules()
        for weight in layer.parameters(recurse=False)
    }
