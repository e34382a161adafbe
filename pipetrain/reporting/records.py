"""The text files of a run's folder, and how they are told from a user's files of the same names.

A file that is not the run's stays as it is, and the run writes NAME.pipetrain.SUFFIX instead.
"""

import itertools
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipetrain.system.files import replacing_own

log = logging.getLogger(__name__)

_LOG = re.compile(rb"^\d{4}-\d\d-\d\d [\d:,]+ INFO backend: ", re.MULTILINE)
_ROW = re.compile(rb'\{"event": "(train_inner|train|valid)", "epoch": .*"num_updates": .*\}\n')
_CHOSEN = re.compile(r"  (balance|devices|chunks): ")  # config.yaml has these in place of `auto`.
_CONFIG_LINES = 117  # A run writes every key, and no release has fewer.


@dataclass(frozen=True)
class Records:
    config: Path
    metrics: Path
    log: Path
    trace: Path

    @staticmethod
    def find(folder: Path, wanted: str, stored: str | None) -> "Records":
        """`wanted` is the config of this command, and `stored` that of the folder's checkpoint."""
        own_log = log_of(folder)
        has_log = own_log.is_file() and own_log.stat().st_size > 0

        def is_config(path: Path) -> bool:
            lines = _settings(_read(path))
            if _read(path).count("\n") < _CONFIG_LINES:
                return False
            if stored and any(lines <= _settings(text) for text in (stored, wanted)):
                return True
            # The log goes on after each config that a run writes, so a later one was edited.
            same_keys = _keys(lines) <= _keys(_settings(wanted)) and " #" not in _read(path)
            return same_keys and has_log and path.stat().st_mtime <= own_log.stat().st_mtime

        def is_metrics(path: Path) -> bool:
            with path.open("rb") as file:
                return bool(stored or has_log) and all(map(_is_row, file))

        return Records(
            _name(folder / "config.yaml", is_config),
            _name(folder / "metrics.jsonl", is_metrics),
            own_log,
            _name(folder / "trace.json", lambda path: _head(path).startswith(b'{"traceEvents"')),
        )

    def begin(self, config: str, stored: str | None) -> None:
        """With checkpoints in the folder, the config changes only when they do."""
        for path in (self.config, self.metrics, self.log):
            if ".pipetrain." in path.name and not path.exists():
                usual = path.with_name(path.name.replace(".pipetrain.", "."))
                log.warning(f"{usual} is not this run's, so it stays; the run writes {path.name}")
        if not stored and self.metrics.exists() and self.metrics.stat().st_size:
            self._keep_earlier_run(config)
        if not (stored and self.config.exists()):
            self.write_config(stored or config)

    def write_config(self, text: str) -> None:
        if text != _read(self.config):
            with replacing_own(self.config) as file:
                file.write_text(text, encoding="utf-8")

    def _keep_earlier_run(self, config: str) -> None:
        """One that left no checkpoint. With the same config, this one repeats its rows."""
        if _settings(config) != _settings(_read(self.config)):
            paths = [path for path in (self.metrics, self.config) if path.exists()]
            for number in itertools.count(1):
                names = [path.with_suffix(f".{number}{path.suffix}") for path in paths]
                if not any(map(os.path.lexists, names)):
                    break
            for path, name in zip(paths, names, strict=True):
                path.rename(name)
            log.info(f"an earlier run's {' and '.join(p.name for p in names)} are kept")


def log_of(folder: Path) -> Path:
    return _name(folder / "train.log", lambda path: bool(_LOG.search(_head(path))))


def metrics_of(folder: Path) -> Path:
    """Of a run that has begun."""
    return _name(folder / "metrics.jsonl", lambda path: True)


def _name(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    other = path.with_suffix(f".pipetrain{path.suffix}")
    if other.exists() or path.is_symlink():
        return other
    with suppress(OSError):
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path))):
            return path
    return other


def _is_row(line: bytes) -> bool:
    """A kill or a power cut may leave part of one."""
    unfinished = not line.endswith(b"\n") and b'{"event": "'.startswith(line.strip(b"\0")[:11])
    return unfinished or bool(_ROW.fullmatch(line))


def _settings(text: str) -> set[str]:
    return {line for line in text.splitlines() if not _CHOSEN.match(line)}


def _keys(lines: set[str]) -> set[str]:
    return {line.partition(":")[0] for line in lines}


def _read(path: Path) -> str:
    return _head(path, 1 << 24).decode(errors="replace") if path.is_file() else ""


def _head(path: Path, size: int = 1 << 16) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
