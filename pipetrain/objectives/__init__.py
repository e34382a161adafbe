"""What training minimises, each a file with a subclass of `Objective`."""

from pipetrain.objectives.case_smoothing import CaseSmoothed, CaseSmoothedRDrop
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.objective import Objective
from pipetrain.objectives.preference import CPO, DPO
from pipetrain.objectives.rdrop import RDrop
from pipetrain.schema import Config


def make_objective(config: Config, capitals: tuple[int, ...] = ()) -> Objective:
    """Return the objective that the config asks for. `capitals` are smoothed over apart."""
    settings, over_all = config.optimization, config.model.origin.is_huggingface
    if method := config.data.preference:
        return {"cpo": CPO, "dpo": DPO}[method](settings.preference_beta)
    if settings.rdrop_alpha:
        alpha, start = settings.rdrop_alpha, settings.rdrop_start_epoch
        if capitals:
            return CaseSmoothedRDrop(
                settings.label_smoothing,
                over_all,
                alpha=alpha,
                start_epoch=start,
                capitals=capitals,
            )
        return RDrop(settings.label_smoothing, over_all, alpha=alpha, start_epoch=start)
    if capitals:
        return CaseSmoothed(settings.label_smoothing, over_all, capitals=capitals)
    return SmoothedCrossEntropy(settings.label_smoothing, over_all)
