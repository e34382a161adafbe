"""A run's folder: who may write there, and which checkpoints it keeps."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from pipetrain.checkpoints.format import Checkpoint, could_not_save, write_checkpoint
from pipetrain.errors import UserError
from pipetrain.files import link_or_copy, sweep
from pipetrain.schema import CheckpointConfig

log = logging.getLogger(__name__)

LAST = "checkpoint_last.safetensors"
BEST = "checkpoint_best.safetensors"


def first_existing(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder. The system drops the lock when the process dies, however it dies."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another run is training in {folder}. Stop it, or choose another --save-dir."
        ) from None
    except OSError as error:
        raise UserError(
            f"cannot write in {folder}: {error.strerror}. Choose another --save-dir."
        ) from None
    try:
        sweep(folder)
        yield
    finally:
        lock.release()


def epoch_name(epoch: int) -> str:
    return f"checkpoint{epoch}.safetensors"


def update_name(epoch: int, update: int) -> str:
    return f"checkpoint_{epoch}_{update}.safetensors"


def save(checkpoint: Checkpoint, names: Sequence[str], config: CheckpointConfig) -> None:
    """The last checkpoint is written last: until it is, a resumed run writes the others again."""
    folder = Path(config.save_dir)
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
