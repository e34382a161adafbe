"""What training minimises, each a file with a subclass of `Objective`."""

from pipetrain.objectives.objective import Objective
from pipetrain.objectives.rdrop import RDrop
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.schema import Config


def make_objective(config: Config) -> Objective:
    settings = config.optimization
    plain = SmoothedCrossEntropy(settings.label_smoothing, bool(config.model.pretrained))
    return RDrop(plain, settings.rdrop_alpha) if settings.rdrop_alpha else plain
