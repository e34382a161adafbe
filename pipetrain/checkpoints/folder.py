"""The checkpoints in a run's folder: their names, and which are kept."""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pipetrain.checkpoints.format import Checkpoint, could_not_save, write_checkpoint, write_into
from pipetrain.checkpoints.path_record import record_paths
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import TensorFile
from pipetrain.schema import CheckpointConfig
from pipetrain.system.files import copy_file, replacing_own

log = logging.getLogger(__name__)

LAST = "checkpoint_last.safetensors"
BEST = "checkpoint_best.safetensors"
_RANKED = re.compile(r"checkpoint\.best_[a-z_]+_(-?\d+\.\d{4})_\d+\.safetensors")
RUNS_NAME = re.compile(rf"checkpoint(_last|_best|\d+|_\d+_\d+)\.safetensors|{_RANKED.pattern}")
"""What a run may replace or remove."""


class Occasion(Enum):
    """Why a run saves."""

    SCHEDULED = auto()
    FINISHED = auto()
    INTERRUPTED = auto()
    """By a signal or a failure."""


def first_existing(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def checkpoints_in(folder: Path) -> list[Path]:
    found = sorted(folder.glob("checkpoint*"))
    return [path for path in found if RUNS_NAME.fullmatch(path.name) and path.exists()]


def latest(folder: Path) -> Path | None:
    """The last checkpoint, or without it the one that has come furthest."""
    return first_existing(folder, [LAST]) or max(checkpoints_in(folder), key=_update, default=None)


def _update(path: Path) -> int:
    return stored_progress(path).get("num_updates", -1)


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


def save(
    checkpoint: Checkpoint,
    names: Sequence[str],
    config: CheckpointConfig,
    occasion: Occasion = Occasion.SCHEDULED,
) -> bool:
    """Save under `names` and as the last checkpoint. False if the flags leave nothing to write.

    The last checkpoint is written last: until it is, a resumed run writes the others again.
    """
    folder, progress = Path(config.save_dir), checkpoint.progress
    folder.mkdir(parents=True, exist_ok=True)  # It may have been removed since the start.
    names = (
        _without_last(checkpoint, names, occasion) if config.no_last_checkpoints else [*names, LAST]
    )
    if not names:
        return False
    others = [folder / name for name in names if name != LAST]
    if others:
        _write(checkpoint, others)
    if LAST not in names:
        (folder / LAST).unlink(missing_ok=True)  # A resumed run would go back to it.
    elif others:
        with _saving(folder / LAST) as file:
            copy_file(others[0], file)
    else:
        write_checkpoint(checkpoint, folder / LAST)
    log.info(f"saved {', '.join(names)} in {folder}")
    _prune(folder, r"checkpoint(\d+)", config.keep_last_epochs, progress.epoch)
    _prune(folder, r"checkpoint_\d+_(\d+)", config.keep_interval_updates, progress.num_updates)
    if config.keep_best_checkpoints > 0:
        for name in filter(_RANKED.fullmatch, progress.ranking[config.keep_best_checkpoints :]):
            (folder / name).unlink(missing_ok=True)
    return True


def separate_hard_links(folder: Path) -> None:
    """Give each checkpoint bytes of its own. Earlier releases saved further names as hard links."""
    for path in checkpoints_in(folder):
        if not path.is_symlink() and path.is_file() and path.stat().st_nlink > 1:
            log.info(f"{path} is a hard link, and becomes a file of its own")
            with _saving(path) as file:
                copy_file(path, file)
                shutil.copystat(path, file)


def _without_last(checkpoint: Checkpoint, names: Sequence[str], occasion: Occasion) -> list[str]:
    """The names to write under --no-last-checkpoints, so that no work is lost by accident."""
    config, progress = checkpoint.config, checkpoint.progress
    folder, update = Path(config.checkpoint.save_dir), progress.num_updates
    out_of_time = 0 < 3600 * config.optimization.stop_time_hours <= progress.train_seconds
    if not names and (occasion is Occasion.INTERRUPTED or out_of_time):
        log.info(f"the run needs {LAST} to resume, and removes it when it next saves")
        return [LAST]
    if not names and occasion is Occasion.FINISHED:
        if _lost_to_best(checkpoint):
            log.info(f"with --no-last-checkpoints, update {update} is not saved: {BEST} is better")
            return []
        names = [update_name(progress.epoch - (progress.batches_done == 0), update)]
    # After going back, the checkpoint that has come furthest is not the one to resume from.
    stale = (path for path in checkpoints_in(folder) if path.name not in (*names, LAST))
    if names and any(_update(path) >= update for path in stale):
        return [*names, LAST]
    return list(names)


def _lost_to_best(checkpoint: Checkpoint) -> bool:
    """Whether a run that ends here has validated this model, and holds a better one."""
    config, progress = checkpoint.config, checkpoint.progress
    return (
        progress.best is not None
        and not config.validation.disable_validation
        and progress.num_updates >= config.validation.validate_after_updates
        and Path(config.checkpoint.save_dir, BEST).exists()
    )


def _write(checkpoint: Checkpoint, paths: Sequence[Path]) -> None:
    """Every file is whole before the first takes its name, and then they do so in order."""
    with ExitStack() as stack:
        first = stack.enter_context(_saving(paths[-1]))
        record_paths(write_into(first, checkpoint), paths[0].parent)
        for path in reversed(paths[:-1]):
            copy_file(first, stack.enter_context(_saving(path)))


@contextmanager
def _saving(path: Path) -> Iterator[Path]:
    try:
        with replacing_own(path) as file:
            yield file
    except OSError as error:
        raise could_not_save(path, error) from None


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
