"""A family is one kind of model: its blocks, and the names that other tools give its weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.objectives.objective import Objective
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.building import named_tensors, outline_modules
from pipetrain.runtime.tensors import Spec
from pipetrain.schema import ModelConfig

WeightNames = dict[str, tuple[str, ...]]
"""For each of our weights, those of another tool whose rows it stacks, in equal parts."""


@dataclass(frozen=True)
class Family(ABC):
    """It can be pickled. `runtime/decoding.py` says what its modules do to decode."""

    config: ModelConfig
    vocabulary: Vocabulary
    seed: int = 1

    is_builtin: ClassVar[bool] = True
    """False if it runs a user's code. That may need the true vocabulary to list its blocks, have
    state beside its weights, and be unable to serve two threads."""

    @abstractmethod
    def blocks(self, objective: Objective) -> list[Block]:
        """They read a chunk's `DevicePairs`, and the last writes the objective's metrics."""

    def outline(self) -> dict[str, Spec]:
        """A built-in family's tensors by their names in a checkpoint. None of them is made."""
        blocks = self.blocks(SmoothedCrossEntropy(0))
        plan = make_plan(blocks, [len(blocks)], [Place("cpu")])
        return {
            name: Spec.of(t) for name, t in named_tensors(outline_modules(blocks), plan).items()
        }

    def weight_names(self) -> WeightNames:
        """In the tool that the family comes from. It may name weights that this model lacks."""
        return {}
