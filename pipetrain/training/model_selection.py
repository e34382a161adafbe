"""What a validation's scores mean for the run: the best model, patience and the plateau."""

import math
from collections.abc import Mapping, Sequence

from pipetrain.checkpoints.folder import BEST, RANKED_NAME, ranked_name
from pipetrain.checkpoints.progress import Progress
from pipetrain.schema import Config
from pipetrain.schema.metrics import DECIMALS, LOWER_IS_BETTER
from pipetrain.training.learning_rates import step_plateau_schedule


def metric_sign(config: Config) -> int:
    """Return 1 if a higher validation score is better, else -1."""
    is_a_cost = config.checkpoint.best_checkpoint_metric in LOWER_IS_BETTER
    return -1 if is_a_cost and not config.checkpoint.maximize_best_checkpoint_metric else 1


def record_validation(
    config: Config,
    progress: Progress,
    scores: Sequence[Mapping[str, float]],
    scheduled: bool,
    epoch_over: bool,
) -> list[str]:
    """Note the mean of the sets' scores in `progress`, and return the checkpoint names it earns.

    Only a `scheduled` validation counts towards --patience and reduce_lr_on_plateau.
    """
    metric, sign = config.checkpoint.best_checkpoint_metric, metric_sign(config)
    score, loss = (sum(row[key] for row in scores) / len(scores) for key in (metric, "loss"))
    names, progress.best_metric = [], metric
    is_finite = math.isfinite(score + loss)
    is_better = is_finite and (progress.best is None or sign * score > sign * progress.best)
    # A young model may score no BLEU at all for a while, and still be learning.
    wins_tie = score == progress.best and loss < (progress.loss_at_best or -math.inf)
    if is_better or wins_tie:
        names = [BEST]
        progress.best, progress.loss_at_best = score, loss
        progress.best_update = progress.num_updates
    if is_better:
        progress.validations_since_best = 0
    elif scheduled:  # Stopping and resuming must not use up patience.
        progress.validations_since_best += 1
    if is_finite:
        names += _enter_ranking(progress, score, sign, config.checkpoint.keep_best_checkpoints)
    if scheduled and epoch_over:
        # fairseq's schedule sees the score as its log shows it, which is often a tie.
        shown = round(score, DECIMALS[metric])
        step_plateau_schedule(config.optimization, progress, shown, sign)
    return names


def forget_scores(progress: Progress) -> None:
    """Clear all that earlier validations have left in `progress`."""
    progress.best = progress.loss_at_best = progress.best_update = progress.plateau_best = None
    progress.validations_since_best = progress.plateau_epochs = 0
    progress.ranking = []


def _enter_ranking(progress: Progress, score: float, sign: int, keep: int) -> list[str]:
    """Enter this model in the ranking, and return its name, if it is among the best `keep`."""
    name = ranked_name(progress.best_metric, score, progress.num_updates)
    entries = dict.fromkeys([*progress.ranking, name])
    ranking = sorted(entries, key=lambda entry: -sign * float(RANKED_NAME.findall(entry)[0]))
    if ranking.index(name) >= keep:
        return []
    progress.ranking = ranking
    return [name]
