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
    score, loss = (sum(row[key] for row in scores) / len(scores) for key in (metric, "loss"))
    names, progress.best_metric = [], metric
    is_finite = math.isfinite(score + loss)
    is_better = is_finite and (progress.best is None or sign * score > sign * progress.best)
    # A young model may score no BLEU at all for a while, and still be learning.
    wins_tie = score == progress.best and loss < (progress.loss_at_best or -math.inf)
    if is_better or wins_tie:
        names = [folder.BEST]
        progress.best, progress.loss_at_best = score, loss
        progress.best_update = progress.num_updates
    if is_better:
        progress.validations_since_best = 0
    elif scheduled:  # Stopping and resuming must not use up patience.
        progress.validations_since_best += 1
    if is_finite:
        names += folder.rank(progress, score, sign, config.checkpoint.keep_best_checkpoints)
    if scheduled and epoch_over:
        # fairseq's schedule sees the score as its log shows it, which is often a tie.
        shown = round(score, 3 if metric in ("loss", "nll_loss") else 2)
        note_epoch(config.optimization, progress, shown, sign)
    return names
