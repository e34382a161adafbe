"""The best model that a run's folder holds when the run goes on. No worse one may replace it."""

from dataclasses import dataclass
from pathlib import Path

from pipetrain.checkpoints.folder import BEST
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.schema import Config


@dataclass(frozen=True)
class Incumbent:
    checkpoint: Checkpoint
    score: float | None
    """None if it was scored in another way than this run scores."""


def find_incumbent(config: Config, valid_checksum: str) -> Incumbent | None:
    """None if there is no best checkpoint, or if it cannot be read."""
    try:
        best = read_checkpoint(Path(config.checkpoint.save_dir, BEST))
    except (OSError, UserError):
        return None
    progress = best.progress
    comparable = scores_alike(best.config, progress, config, valid_checksum)
    is_its_own_score = progress.best_update in (None, progress.num_updates)
    return Incumbent(best, progress.best if comparable and is_its_own_score else None)


def scores_alike(stored: Config, progress: Progress, config: Config, valid_checksum: str) -> bool:
    """Whether a score from a checkpoint compares with those that `config` gives on this text."""
    if progress.valid_checksum:
        same_text = progress.valid_checksum == valid_checksum
    else:  # Format 1 and fairseq store no checksum.
        same_text = stored.data.valid_subset == config.data.valid_subset
    if not progress.best_metric:  # fairseq stores too little to tell more.
        return same_text
    return same_text and _method(stored) == _method(config)


def forget_scores(progress: Progress) -> None:
    progress.best = progress.loss_at_best = progress.best_update = progress.plateau_best = None
    progress.validations_since_best = progress.plateau_epochs = 0
    progress.ranking = []


def _method(config: Config) -> tuple[object, ...]:
    """All that a validation score depends on, besides the model and the text."""
    choosing, model = config.checkpoint, config.model
    metric = choosing.best_checkpoint_metric
    pairs = model.max_source_positions, model.max_target_positions, config.data.truncate_source
    if metric in ("bleu", "chrf"):
        return metric, pairs, config.generation, config.data.skip_invalid_size_inputs_valid_test
    smoothing = config.optimization.label_smoothing if metric == "loss" else None
    return metric, pairs, smoothing, choosing.maximize_best_checkpoint_metric
