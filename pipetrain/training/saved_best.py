"""The best checkpoint that a run's folder holds on resuming, which no worse model may replace."""

from dataclasses import dataclass
from pathlib import Path

from pipetrain.checkpoints.folder import BEST
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.schema import Config
from pipetrain.schema.metrics import METRIC_OF_SCORE, SCORER
from pipetrain.schema.paths import hide_command


@dataclass(frozen=True)
class SavedBest:
    checkpoint: Checkpoint
    score: float | None
    """The validation score, or None if it is not comparable with this run's scores."""


def read_saved_best(config: Config, valid_checksum: str) -> SavedBest | None:
    """Return the folder's best checkpoint with its score, or None if there is none to read."""
    try:
        best = read_checkpoint(Path(config.checkpoint.save_dir, BEST))
    except (OSError, UserError):
        return None
    progress = best.progress
    comparable = are_scores_comparable(best.config, progress, config, valid_checksum)
    is_its_own_score = progress.best_update in (None, progress.num_updates)
    return SavedBest(best, progress.best if comparable and is_its_own_score else None)


def are_scores_comparable(
    stored: Config, progress: Progress, config: Config, valid_checksum: str
) -> bool:
    """Return whether a checkpoint was scored on this validation text, and as `config` scores."""
    if progress.valid_checksum:
        same_text = progress.valid_checksum == valid_checksum
    else:  # A checkpoint from fairseq, for one, has no checksum.
        same_text = stored.data.valid_subset == config.data.valid_subset
    if not progress.best_metric:  # fairseq stores too little to tell more.
        return same_text
    return same_text and _scoring_settings(stored) == _scoring_settings(config)


def _scoring_settings(config: Config) -> tuple[object, ...]:
    """Return all that a validation score depends on, besides the model and the text."""
    metric, model = config.checkpoint.best_checkpoint_metric, config.model
    limits = model.max_source_positions, model.max_target_positions, config.data.truncate_source
    if metric in METRIC_OF_SCORE:
        scorer = metric == SCORER and hide_command(config.validation.scorer)
        skips = config.data.skip_invalid_size_inputs_valid_test
        return metric, scorer, limits, config.generation, skips
    settings = config.optimization
    loss = settings.label_smoothing, config.data.preference, settings.preference_beta
    return (
        metric,
        limits,
        metric == "loss" and loss,
        config.checkpoint.maximize_best_checkpoint_metric,
    )
