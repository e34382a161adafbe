"""What training minimises, each a file with a subclass of `Objective`."""

from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.objective import Objective
from pipetrain.objectives.preference import CPO, DPO
from pipetrain.objectives.rdrop import RDrop
from pipetrain.schema import Config


def make_objective(config: Config) -> Objective:
    """Return the objective that the config asks for."""
    settings, over_all = config.optimization, config.model.origin.is_huggingface
    if method := config.data.preference:
        return {"cpo": CPO, "dpo": DPO}[method](settings.preference_beta)
    if settings.rdrop_alpha:
        return RDrop(settings.label_smoothing, over_all, alpha=settings.rdrop_alpha)
    return SmoothedCrossEntropy(settings.label_smoothing, over_all)
