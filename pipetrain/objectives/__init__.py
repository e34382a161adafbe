"""What training minimises, each a file with a subclass of `Objective`."""

from pipetrain.objectives.objective import Objective
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.schema import OptimizationConfig


def make_objective(config: OptimizationConfig) -> Objective:
    return SmoothedCrossEntropy(config.label_smoothing)
