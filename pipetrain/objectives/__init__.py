"""What training minimises, each a file with a subclass of `Objective`."""

from pipetrain.objectives.objective import Objective
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.schema import Config


def make_objective(config: Config) -> Objective:
    return SmoothedCrossEntropy(config.optimization.label_smoothing, bool(config.model.pretrained))
