"""The names of the checkpoints in a run's folder, and finding them. Imports no torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

LAST = "checkpoint_last.safetensors"
BEST = "checkpoint_best.safetensors"
RANKED_NAME = re.compile(r"checkpoint\.best_[a-z_]+(?:\+\+|[12L])?_(-?\d+\.\d{4})_\d+\.safetensors")
CHECKPOINT_NAME = re.compile(
    rf"checkpoint(_last|_best|\d+|_\d+_\d+)\.safetensors|{RANKED_NAME.pattern}"
)
"""Matches every name under which a run saves, and which it may therefore replace or remove."""


def epoch_name(epoch: int) -> str:
    return f"checkpoint{epoch}.safetensors"


def update_name(epoch: int, update: int) -> str:
    return f"checkpoint_{epoch}_{update}.safetensors"


def ranked_name(metric: str, score: float, update: int) -> str:
    """Return the name under which --keep-best-checkpoints saves a model."""
    return f"checkpoint.best_{metric}_{score:.4f}_{update}.safetensors"


def first_existing(folder: Path, names: Sequence[str]) -> Path | None:
    """Return the path of the first of `names` that exists in `folder`."""
    return next((folder / name for name in names if (folder / name).exists()), None)


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the files of a folder that have the names of a run's checkpoints."""
    paths = sorted(folder.glob("checkpoint*"))
    return [path for path in paths if CHECKPOINT_NAME.fullmatch(path.name) and path.exists()]


def latest_checkpoint(folder: Path) -> Path | None:
    """Return checkpoint_last, or without it the checkpoint with the most updates."""
    return first_existing(folder, [LAST]) or max(
        list_checkpoints(folder), key=stored_update, default=None
    )


def stored_update(path: Path) -> int:
    """Return the update after which a checkpoint was saved, or -1 if it cannot be read."""
    return read_metadata(path, "progress").get("num_updates", -1)


def read_metadata(path: Path, part: str) -> dict[str, Any]:
    """Return a checkpoint's "config" or "progress" as stored, neither verified nor upgraded.

    The result is empty for a file that is damaged or no checkpoint.
    """
    try:
        with safe_open(path, "np") as file:
            return dict(json.loads(file.metadata()[part]))
    except (SafetensorError, ValueError, LookupError, TypeError, OSError):
        return {}
