"""The rules between validation, its metrics and the choice of the best model."""

from pipetrain.errors import UserError
from pipetrain.schema.metrics import METRIC_OF_SCORE, metric_names
from pipetrain.schema.sections import Config


def complete_validation(config: Config) -> None:
    """Let a named metric switch translating on, and refuse settings that contradict."""
    validation, metric = config.validation, config.checkpoint.best_checkpoint_metric
    if validation.metrics:
        validation.metrics = metric_names(validation.metrics)
    if validation.metrics or validation.scorer:
        validation.eval_bleu = True
    if validation.disable_validation:
        return
    if metric in METRIC_OF_SCORE and not validation.eval_bleu:
        raise UserError(
            f"--best-checkpoint-metric is {metric}, but validation translates nothing. "
            "Add --eval-bleu, or use --best-checkpoint-metric loss."
        )
    if metric == "ter" and config.checkpoint.maximize_best_checkpoint_metric:
        raise UserError(
            "TER counts errors, so --maximize-best-checkpoint-metric would keep the worst model. "
            "Leave it out."
        )
