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
        alpha, start = settings.rdrop_alpha, settings.rdrop_start_epoch
        return RDrop(settings.label_smoothing, over_all, alpha=alpha, start_epoch=start)
    return SmoothedCrossEntropy(settings.label_smoothing, over_all)
