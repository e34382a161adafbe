"""The engine of backends in which one process gives every worker its orders."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipetrain.runtime.engine import AdamStep, Batch, Totals


class Driver(ABC):
    @abstractmethod
    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every lane's Worker at once; return the results, or the first error."""

    def accumulate(self, batches: Sequence[Batch], loss_scale: float = 1.0) -> Totals:
        return Totals.of(self.call("accumulate", batches, loss_scale))

    def step(self, adam: AdamStep) -> None:
        self.call("step", adam)

    def evaluate(self, batches: Sequence[Batch]) -> Mapping[str, float]:
        return Totals.of(self.call("evaluate", batches)).results

    def state(self, optimizer: bool = True) -> dict[str, Tensor]:
        return dict(ChainMap(*self.call("state", optimizer)))

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.call("load", state)

    def parameter_counts(self) -> list[int]:
        counts = ChainMap(*self.call("parameter_counts"))
        return [counts[stage] for stage in sorted(counts)]
