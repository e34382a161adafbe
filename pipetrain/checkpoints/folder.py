"""The checkpoints in a run's folder: their names, and which are kept."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pipetrain.checkpoints.format import Checkpoint, could_not_save, write_checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import TensorFile
from pipetrain.files import link_or_copy
from pipetrain.schema import CheckpointConfig

log = logging.getLogger(__name__)

LAST = "checkpoint_last.safetensors"
BEST = "checkpoint_best.safetensors"
_RANKED = re.compile(r"checkpoint\.best_[a-z_]+_(-?\d+\.\d{4})_\d+\.safetensors")
RUNS_NAME = re.compile(rf"checkpoint(_last|_best|\d+|_\d+_\d+)\.safetensors|{_RANKED.pattern}")
"""What a run may replace or remove."""


def first_existing(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def checkpoints_in(folder: Path) -> list[Path]:
    found = sorted(folder.glob("checkpoint*"))
    return [path for path in found if RUNS_NAME.fullmatch(path.name) and path.exists()]


def latest(folder: Path) -> Path | None:
    """The last checkpoint, or without it the one that has come furthest."""
    return first_existing(folder, [LAST]) or max(
        checkpoints_in(folder),
        key=lambda path: stored_progress(path).get("num_updates", -1),
        default=None,
    )


def stored_progress(path: Path) -> dict[str, Any]:
    """From the header alone, unchecked. Empty for a file that is damaged or no checkpoint."""
    try:
        return dict(json.loads(TensorFile(path).metadata["progress"]))
    except (SafetensorError, ValueError, LookupError, TypeError, OSError):
        return {}


def epoch_name(epoch: int) -> str:
    return f"checkpoint{epoch}.safetensors"


def update_name(epoch: int, update: int) -> str:
    return f"checkpoint_{epoch}_{update}.safetensors"


def rank(progress: Progress, score: float, sign: int, keep: int) -> list[str]:
    """Enter this model in the ranking, and return its name, if it is among the best `keep`."""
    name = f"checkpoint.best_{progress.best_metric}_{score:.4f}_{progress.num_updates}.safetensors"
    entries = dict.fromkeys([*progress.ranking, name])
    ranking = sorted(entries, key=lambda entry: -sign * float(_RANKED.findall(entry)[0]))
    if ranking.index(name) >= keep:
        return []
    progress.ranking = ranking
    return [name]


def save(checkpoint: Checkpoint, names: Sequence[str], config: CheckpointConfig) -> None:
    """The last checkpoint is written last: until it is, a resumed run writes the others again."""
    folder = Path(config.save_dir)
    folder.mkdir(parents=True, exist_ok=True)  # It may have been removed since the start.
    first, *others = (folder / name for name in [*names, LAST])
    write_checkpoint(checkpoint, first)
    for path in others:
        try:
            link_or_copy(first, path)
        except OSError as error:
            raise could_not_save(path, error) from None
    log.info(f"saved {', '.join([*names, LAST])} in {folder}")
    progress = checkpoint.progress
    _prune(folder, r"checkpoint(\d+)", config.keep_last_epochs, progress.epoch)
    _prune(folder, r"checkpoint_\d+_(\d+)", config.keep_interval_updates, progress.num_updates)
    if config.keep_best_checkpoints > 0:
        for name in filter(_RANKED.fullmatch, progress.ranking[config.keep_best_checkpoints :]):
            (folder / name).unlink(missing_ok=True)


def _prune(folder: Path, pattern: str, keep: int, now: int) -> None:
    """Higher numbers than `now` are from before a reset, and must not push out the newest."""
    numbered = sorted(
        (int(match[1]), path)
        for path in folder.glob("*.safetensors")
        if (match := re.fullmatch(pattern, path.stem)) and int(match[1]) <= now
    )
    if keep > 0:
        for _, path in numbered[:-keep]:
            path.unlink()
