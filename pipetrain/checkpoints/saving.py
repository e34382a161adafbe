"""Saving a checkpoint under its names in a run's folder, and removing the outdated ones."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path

from pipetrain.checkpoints.folder import (
    BEST,
    LAST,
    RANKED_NAME,
    list_checkpoints,
    stored_update,
    update_name,
)
from pipetrain.checkpoints.format import Checkpoint, write_into
from pipetrain.checkpoints.path_record import record_paths
from pipetrain.errors import RunError
from pipetrain.system.atomic_files import copy_file, replace_unchecked

log = logging.getLogger(__name__)


class SaveReason(Enum):
    """Why a run saves, which decides what --no-last-checkpoints writes."""

    SCHEDULED = auto()
    FINISHED = auto()
    INTERRUPTED = auto()
    """A signal or a failure ends the run."""


def save_checkpoint(checkpoint: Checkpoint, names: Sequence[str], reason: SaveReason) -> bool:
    """Save under `names` and as checkpoint_last. Return False if the flags leave nothing to write.

    checkpoint_last is written last: until it is, a resumed run writes the others again.
    """
    config, progress = checkpoint.config.checkpoint, checkpoint.progress
    folder = Path(config.save_dir)
    folder.mkdir(parents=True, exist_ok=True)  # The folder may have been removed meanwhile.
    if config.no_last_checkpoints:
        names = _names_without_last(checkpoint, names, reason)
    else:
        names = [*names, LAST]
    if not names:
        return False
    others = [folder / name for name in names if name != LAST]
    _write_copies(checkpoint, others or [folder / LAST])
    if LAST not in names:
        (folder / LAST).unlink(missing_ok=True)  # A resumed run would go back to it.
    elif others:
        with _replace_checkpoint(folder / LAST) as file:
            copy_file(others[0], file)
    log.info(f"saved {', '.join(names)} in {folder}")
    _prune(folder, r"checkpoint(\d+)", config.keep_last_epochs, progress.epoch)
    _prune(folder, r"checkpoint_\d+_(\d+)", config.keep_interval_updates, progress.num_updates)
    if config.keep_best_checkpoints > 0:
        for name in filter(RANKED_NAME.fullmatch, progress.ranking[config.keep_best_checkpoints :]):
            (folder / name).unlink(missing_ok=True)
    return True


def _names_without_last(
    checkpoint: Checkpoint, names: Sequence[str], reason: SaveReason
) -> list[str]:
    """Return the names to write under --no-last-checkpoints, so that no work is lost."""
    config, progress = checkpoint.config, checkpoint.progress
    folder, update = Path(config.checkpoint.save_dir), progress.num_updates
    out_of_time = 0 < 3600 * config.optimization.stop_time_hours <= progress.train_seconds
    if not names and (reason is SaveReason.INTERRUPTED or out_of_time):
        log.info(f"the run needs {LAST} to resume, and removes it when it next saves")
        return [LAST]
    if not names and reason is SaveReason.FINISHED:
        if _has_better_checkpoint(checkpoint):
            log.info(f"with --no-last-checkpoints, update {update} is not saved: {BEST} is better")
            return []
        names = [update_name(progress.epoch - (progress.batches_done == 0), update)]
    # After going back, the checkpoint that has come furthest is not the one to resume from.
    stale = (path for path in list_checkpoints(folder) if path.name not in (*names, LAST))
    if names and any(stored_update(path) >= update for path in stale):
        return [*names, LAST]
    return list(names)


def _has_better_checkpoint(checkpoint: Checkpoint) -> bool:
    """Return whether a run that ends here has validated this model, and holds a better one."""
    config, progress = checkpoint.config, checkpoint.progress
    return (
        progress.best is not None
        and not config.validation.disable_validation
        and progress.num_updates >= config.validation.validate_after_updates
        and Path(config.checkpoint.save_dir, BEST).exists()
    )


def _write_copies(checkpoint: Checkpoint, paths: Sequence[Path]) -> None:
    """Write the checkpoint to every path. All files are whole before they are renamed, in order."""
    with ExitStack() as stack:
        original = stack.enter_context(_replace_checkpoint(paths[-1]))
        record_paths(write_into(original, checkpoint), paths[0].parent)
        for path in reversed(paths[:-1]):
            copy_file(original, stack.enter_context(_replace_checkpoint(path)))


@contextmanager
def _replace_checkpoint(path: Path) -> Iterator[Path]:
    """Yield a file that then replaces `path`, and explain a failure to write it."""
    try:
        with replace_unchecked(path) as file:
            yield file
    except OSError as error:
        raise RunError(
            f"could not write {path}: {error.strerror or error}\n"
            "  Earlier checkpoints are whole. Make room, then run the same command again."
        ) from None


def _prune(folder: Path, pattern: str, keep: int, current: int) -> None:
    """Remove all but the `keep` highest-numbered checkpoints whose names match `pattern`.

    Numbers above `current` are from before a reset, and must not push out the newest.
    """
    numbered = sorted(
        (int(match[1]), path)
        for path in folder.glob("*.safetensors")
        if (match := re.fullmatch(pattern, path.stem)) and int(match[1]) <= current
    )
    if keep > 0:
        for _, path in numbered[:-keep]:
            path.unlink()
