"""What a validation's scores mean for the run: the best model, patience and the plateau."""

import math
from collections.abc import Mapping, Sequence

from pipetrain.checkpoints import folder
from pipetrain.checkpoints.progress import Progress
from pipetrain.schema import Config
from pipetrain.training.learning_rates import note_epoch


def direction(config: Config) -> int:
    """1 if a higher score is better, else -1."""
    choosing = config.checkpoint
    by_text = choosing.best_checkpoint_metric in ("bleu", "chrf")
    return 1 if by_text or choosing.maximize_best_checkpoint_metric else -1


def judge(
    config: Config,
    progress: Progress,
    scores: Sequence[Mapping[str, float]],
    scheduled: bool,
    epoch_over: bool,
) -> list[str]:
    """Note the mean of the sets' scores in `progress`, and return the names that it earns."""
    metric, sign = config.checkpoint.best_checkpoint_metric, direction(config)
    if progress.best_metric not in ("", metric):
        progress.best = progress.plateau_best = None
        progress.ranking = []
    score, loss = (sum(own[key] for own in scores) / len(scores) for key in (metric, "loss"))
    names, progress.best_metric = [], metric
    is_finite = math.isfinite(score + loss)
    if is_finite and (progress.best is None or sign * score > sign * progress.best):
        names, progress.best, progress.validations_since_best = [folder.BEST], score, 0
    elif scheduled:  # Stopping and resuming must not use up patience.
        progress.validations_since_best += 1
    if is_finite:
        names += folder.rank(progress, score, sign, config.checkpoint.keep_best_checkpoints)
    if scheduled and epoch_over:
        # fairseq's schedule sees the score as its log shows it, which is often a tie.
        shown = round(score, 3 if metric in ("loss", "nll_loss") else 2)
        note_epoch(config.optimization, progress, shown, sign)
    return names
