"""A lane's own part in writing a checkpoint."""

from typing import Any, Protocol

from pipetrain.runtime.weights import Weights


class SaveRequest(Protocol):
    """Tells each lane what to write, and where."""

    def run(self, weights: Weights, lane: int, replica: int) -> Any: ...
