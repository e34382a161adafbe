"""Saving a checkpoint under its names in a run's folder, and removing the outdated ones."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path

from pipetrain.checkpoints.folder import (
    BEST,
    LAST,
    RANKED_NAME,
    latest_checkpoint,
    list_checkpoints,
    stored_update,
    update_name,
)
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint, write_into
from pipetrain.checkpoints.frozen import (
    frozen_name,
    holds_frozen,
    needed_frozen_name,
    read_frozen,
    remove_unneeded_frozen,
    write_frozen,
)
from pipetrain.checkpoints.path_record import record_paths
from pipetrain.checkpoints.tensor_file import Checksums, checksum_of, format_checksums
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.engine import EngineState
from pipetrain.runtime.lane_writers import LaneWriters
from pipetrain.system.atomic_files import copy_file, reflink, replace_unchecked, sync_file
from pipetrain.system.terminal import on_terminal

log = logging.getLogger(__name__)


class SaveReason(Enum):
    """Why a run saves, which decides what --no-last-checkpoints writes."""

    SCHEDULED = auto()
    FINISHED = auto()
    INTERRUPTED = auto()
    """A signal or a failure ends the run."""


class Saver:
    """Writes the checkpoints of one run. Only the leader uses it."""

    def __init__(self, folder: Path, leaves_frozen_out: bool = True) -> None:
        self._folder, self._leaves_frozen_out = folder, leaves_frozen_out
        self._frozen: Checksums = {}
        self._frozen_bytes: int | None = None
        """The size of the frozen file, once that is known to be whole."""

    def store_frozen(self, state: EngineState) -> None:
        """Make sure that the folder holds the frozen weights, which saves then leave out."""
        if not (state.frozen and self._leaves_frozen_out):
            return
        if not self._frozen:
            in_lanes = state.frozen & state.writers.owners.keys()
            checksums = state.writers.checksums(sorted(in_lanes))
            checksums |= {key: checksum_of(state, key) for key in sorted(state.frozen - in_lanes)}
            self._frozen = format_checksums(checksums)
        path = self._folder / frozen_name(self._frozen)
        if path.is_file() and path.stat().st_size == self._frozen_bytes:
            return
        weights = state.without(state.specs.keys() - state.frozen)
        if not holds_frozen(path, weights, self._frozen):
            self._folder.mkdir(parents=True, exist_ok=True)
            with _replace_checkpoint(path) as file:
                write_frozen(file, weights, state.writers)
            log.info(f"the frozen weights are in {path}, and saves leave them out until the end")
        self._frozen_bytes = path.stat().st_size
        if state.originals:
            state.originals.move_to(read_frozen(path, self._frozen))

    def save(self, checkpoint: Checkpoint, names: Sequence[str], reason: SaveReason) -> bool:
        """Save under `names` and as checkpoint_last. Return False if the flags leave no name.

        checkpoint_last is written last: until it is, a resumed run writes the others again.
        """
        folder, started = self._folder, time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)  # The folder may have been removed meanwhile.
        if checkpoint.config.checkpoint.no_last_checkpoints:
            names = _names_without_last(checkpoint, names, reason)
        else:
            names = [*names, LAST]
        if not names:
            return False
        if isinstance(checkpoint.tensors, EngineState):
            self.store_frozen(checkpoint.tensors)
        others = [folder / name for name in names if name != LAST]
        self._write_copies(checkpoint, others or [folder / LAST])
        if LAST not in names:
            (folder / LAST).unlink(missing_ok=True)  # A resumed run would go back to it.
        elif others:
            with _replace_checkpoint(folder / LAST) as file:
                self._copy(checkpoint, others[0], file)
        megabytes = sum((folder / name).stat().st_size for name in names) / 1e6
        cost = f"{megabytes:,.1f} MB in {time.monotonic() - started:.2f} s"
        log.info(f"saved {', '.join(names)} in {folder} ({cost})", extra=on_terminal(""))
        _remove_outdated(folder, checkpoint)
        remove_unneeded_frozen(folder, frozen_name(self._frozen) if self._frozen else None)
        return True

    def finish(self) -> None:
        """Put the frozen weights into the best and the last checkpoint of a run that has ended.

        Each is replaced by a file of the same meaning, so a kill at any moment loses nothing.
        """
        folder = self._folder
        for path in filter(None, [latest_checkpoint(folder), folder / BEST]):
            if not path.is_symlink() and needed_frozen_name(path):
                try:
                    with _replace_checkpoint(path) as file:
                        write_into(file, read_checkpoint(path))
                except UserError as error:  # Status 2 would say that nothing has changed.
                    raise RunError(str(error)) from None
                log.info(f"{path} now holds the frozen weights too")
        remove_unneeded_frozen(folder, None)

    def _write_copies(self, checkpoint: Checkpoint, paths: Sequence[Path]) -> None:
        """Write the checkpoint to every path. All are whole before they are renamed, in order."""
        with ExitStack() as stack:
            original = stack.enter_context(_replace_checkpoint(paths[-1]))
            hidden = write_into(original, checkpoint, _writers_of(checkpoint), self._frozen)
            record_paths(hidden, self._folder)
            sync_file(original)
            for path in reversed(paths[:-1]):
                self._copy(checkpoint, original, stack.enter_context(_replace_checkpoint(path)))

    def _copy(self, checkpoint: Checkpoint, original: Path, copy: Path) -> None:
        """Fill `copy` with the checkpoint that `original` holds, and put it on the disk."""
        lanes = _writers_of(checkpoint)
        if not (lanes and lanes.all_share):
            copy_file(original, copy)
            return
        if not reflink(original, copy):  # All lanes together write faster than the leader copies.
            write_into(copy, checkpoint, lanes, self._frozen)
        sync_file(copy)


def _writers_of(checkpoint: Checkpoint) -> LaneWriters | None:
    """Return the lanes that hold a checkpoint's tensors, if any do."""
    return checkpoint.tensors.writers if isinstance(checkpoint.tensors, EngineState) else None


def _remove_outdated(folder: Path, checkpoint: Checkpoint) -> None:
    """Remove the checkpoints that the --keep flags no longer keep, now that this one is saved."""
    config, progress = checkpoint.config.checkpoint, checkpoint.progress
    _prune(folder, r"checkpoint(\d+)", config.keep_last_epochs, progress.epoch)
    _prune(folder, r"checkpoint_\d+_(\d+)", config.keep_interval_updates, progress.num_updates)
    if config.keep_best_checkpoints > 0:
        for name in filter(RANKED_NAME.fullmatch, progress.ranking[config.keep_best_checkpoints :]):
            (folder / name).unlink(missing_ok=True)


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
