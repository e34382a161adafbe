"""What a lane asks of an optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from pipetrain.planning.blocks import Block, Shape

Slots = Mapping[str, Tensor]
"""An optimiser's state for one weight."""
AVERAGE = "ema"
"""A slot that counts as part of the model: it starts as the weight, and no reset clears it."""
FIRST_STEP = "first_step"
"""Saved like a slot, for a weight that was unfrozen later: the step that was its first."""

_TORCHS_PROJECTIONS = nn.Linear, nn.MultiheadAttention


class Role(NamedTuple):
    parts: int = 1
    """How many equal matrices or vectors the weight stacks, such as queries, keys and values."""
    is_matrix: bool = False
    """It is a projection within a layer, and no embedding, output layer, bias or norm."""


@dataclass(frozen=True)
class OptimizerStep:
    number: int
    """Counted from 1. An optimiser is given the count since its weights' own first step."""
    lr: float
    divisor: float
    """Gradients are divided by this first: tokens, loss scale and clipping in one number."""
    update: int = 0
    """The run's own count, which goes on when the optimiser's state is lost."""


class Optimizer(Protocol):
    """Settings that can be pickled. Each lane makes and keeps the slots of its own weights."""

    def slots(self, weight: Tensor, role: Role) -> Mapping[str, Shape]:
        """They start as zeros, and are saved as `SLOT/NAME`."""

    def step(self, weights: Sequence[Tensor], slots: Sequence[Slots], step: OptimizerStep) -> None:
        """Change the weights and slots in place. Each weight's `.grad` may be changed too."""


def roles_in(block: Block, module: nn.Module, is_last: bool) -> dict[Tensor, Role]:
    """Of each weight. A layer whose weights are matrices has an attribute `stacked_parts`."""
    tied = {module.get_parameter(path) for path in block.shares}
    roles: dict[Tensor, Role] = {}
    for layer in module.modules():
        projects = hasattr(layer, "stacked_parts") or isinstance(layer, _TORCHS_PROJECTIONS)
        for name, weight in layer.named_parameters(recurse=False):
            parts = 3 if name.startswith("in_proj_") else getattr(layer, "stacked_parts", 1)
            # In a user's model, the output layer and a tied embedding may be an nn.Linear too.
            inner = not is_last and weight not in tied
            roles[weight] = Role(parts, projects and inner and weight.dim() == 2)
    return roles
