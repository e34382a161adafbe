"""Predicts the most disk that a run's folder takes. It follows `Saver`, save by save.

Every validation is taken to find a better model, which is when a run writes the most.
"""

import os
import re
import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from pipetrain.checkpoints.folder import BEST, LAST, RANKED_NAME, list_checkpoints
from pipetrain.schema import CheckpointConfig, Config
from pipetrain.training.checkpoint_size import CheckpointSize
from pipetrain.training.run_time import Pause, RunTime

# The config, the logs, the metrics and TensorBoard's events: at the start, and for each report.
_FIRST_LOG_BYTES = 7000
_REPORT_BYTES = 1200

EPOCH, UPDATE, RANKED = "epoch", "update", "ranked"


@dataclass(frozen=True)
class RunDisk:
    """The bytes of a run's folder."""

    folder: Path
    checkpoint: CheckpointSize
    peak: int
    """The most at any moment. A run without a limit adds `growth` with each epoch."""
    growth: int
    final: int
    kept: dict[str, int]
    """The number of checkpoints of each kind at the end."""
    piles_up: list[str]
    """The kinds of checkpoint that the run writes and never removes."""
    held: int
    """What the folder's checkpoints take already."""
    free: int | None
    """The room on its disk, if that can be found out."""

    @property
    def needed(self) -> int:
        """The room that the run needs, or without a limit its first epoch."""
        return self.peak + self.growth - self.held


class _Folder:
    """The sizes of the checkpoints in a run's folder, oldest first for each kind."""

    def __init__(self, flags: CheckpointConfig, size: CheckpointSize) -> None:
        self._flags, self._size = flags, size
        self.keep = {BEST: 1, LAST: 1, EPOCH: flags.keep_last_epochs}
        self.keep |= {UPDATE: flags.keep_interval_updates, RANKED: flags.keep_best_checkpoints}
        self.files: dict[str, deque[int]] = {kind: deque() for kind in self.keep}
        self.written = dict.fromkeys(self.keep, 0)
        self.frozen = self.total = self.peak = 0

    def add_existing(self, folder: Path) -> None:
        """Take in the files of a run that is to be resumed."""
        for path in list_checkpoints(folder):
            self.files[_kind_of(path.name)].append(path.stat().st_size)
        self.frozen = sum(path.stat().st_size for path in folder.glob("frozen_*.safetensors"))
        self._grow(self.frozen + sum(map(sum, self.files.values())))

    def store_frozen(self) -> None:
        if not self.frozen:
            self.frozen = self._size.frozen
            self._grow(self.frozen)

    def save(self, kinds: list[str], size: int) -> None:
        """Write a checkpoint of each kind, then the last one, and remove the outdated ones."""
        self._write(kinds, size)
        if not self._flags.no_last_checkpoints:
            self._write([LAST], size)
        elif kinds:
            self._prune(LAST, 0)
        for kind in (EPOCH, UPDATE, RANKED):
            if self.keep[kind] > 0:
                self._prune(kind, self.keep[kind])

    def finish(self) -> None:
        """Put the frozen weights into the latest and the best checkpoint."""
        if not self.frozen:
            return
        latest = next(kind for kind in (LAST, BEST, UPDATE, EPOCH) if self.files[kind])
        whole = [kind for kind in dict.fromkeys([latest, BEST]) if self.files[kind]]
        for kind in whole:
            before = self.files[kind][-1]
            self.files[kind][-1] = self._size.saved + self.frozen
            self._grow(self.files[kind][-1])
            self.total -= before
        if sum(map(len, self.files.values())) == len(whole):  # No other checkpoint needs them.
            self.total -= self.frozen

    def _write(self, kinds: list[str], size: int) -> None:
        """Write new files. All are whole before any replaces an old one."""
        self._grow(len(kinds) * size)
        for kind in kinds:
            self.files[kind].append(size)
            self.written[kind] += 1
            if kind in (BEST, LAST):
                self._prune(kind, 1)

    def _grow(self, size: int) -> None:
        self.total += size
        self.peak = max(self.peak, self.total)

    def _prune(self, kind: str, keep: int) -> None:
        while len(self.files[kind]) > keep:
            self.total -= self.files[kind].popleft()


def predict_disk(config: Config, time: RunTime, size: CheckpointSize, resumes: bool) -> RunDisk:
    """Play the run's saves. With `resumes`, the checkpoints in its folder are its own."""
    flags, path = config.checkpoint, Path(config.checkpoint.save_dir)
    folder = _Folder(flags, size)
    if resumes:
        folder.add_existing(path)
    held = folder.total
    if time.pauses and not flags.no_save:
        _play_saves(folder, flags, time, size)
    reports = time.updates // config.common.log_interval + time.epochs + time.validations + 1
    logs = reports * _REPORT_BYTES
    peak, final = (_FIRST_LOG_BYTES + logs + total for total in (folder.peak, folder.total))
    piles_up = [kind for kind in (EPOCH, UPDATE) if folder.written[kind] and folder.keep[kind] <= 0]
    growth = 0
    if not time.limit:
        piled = logs + size.saved * sum(folder.written[kind] for kind in piles_up)
        peak, final, growth = peak - piled, final - piled, piled // time.epochs
    kept = {kind: len(sizes) for kind, sizes in folder.files.items() if sizes}
    return RunDisk(path, size, peak, growth, final, kept, piles_up, held, _free_bytes(path))


def _play_saves(
    folder: _Folder, flags: CheckpointConfig, time: RunTime, size: CheckpointSize
) -> None:
    folder.store_frozen()
    saved_at = 0.0
    for pause in time.pauses:
        if 0 < 60 * flags.save_interval_minutes < pause.train_seconds - saved_at:
            folder.save([], size.saved)
        kinds = _kinds_saved(flags, pause)
        if kinds or pause.saves_epoch or pause.limit:
            # The optimiser has no state before its first step.
            folder.save(kinds, size.saved if pause.update else size.model)
            saved_at = pause.train_seconds
    if not any(folder.files.values()):  # A run without a limit still saves when it is stopped.
        folder.save([UPDATE], size.saved)
    folder.finish()


def _kinds_saved(flags: CheckpointConfig, pause: Pause) -> list[str]:
    """Return the kinds of checkpoint that a pause writes, besides the last one."""
    is_due = {
        BEST: pause.validates,
        RANKED: pause.validates and flags.keep_best_checkpoints > 0,
        EPOCH: pause.saves_epoch and not flags.no_epoch_checkpoints,
        UPDATE: pause.saves_update,
    }
    kinds = [kind for kind in is_due if is_due[kind]]
    return [UPDATE] if pause.limit and flags.no_last_checkpoints and not kinds else kinds


def _kind_of(name: str) -> str:
    if name in (BEST, LAST):
        return name
    if RANKED_NAME.fullmatch(name):
        return RANKED
    return EPOCH if re.match(r"checkpoint\d", name) else UPDATE


def _free_bytes(folder: Path) -> int | None:
    """Return the room on the disk that has the folder, or would have it."""
    folder = folder.absolute()
    try:
        return shutil.disk_usage(next(filter(os.path.exists, [folder, *folder.parents]))).free
    except OSError:
        return None
