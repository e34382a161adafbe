"""Bringing the checkpoints and run folders of earlier releases to today's format.

No other module knows an earlier format, except `schema/upgrading.py` for the settings.

    Checkpoint format 1   No checksums of tensors or of the data, no run id, other progress keys
    Checkpoint format 2   Absolute paths in place of stand-ins, which need no upgrade
    Run folders           No list of the run's files; hard links between checkpoints
"""

import logging
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pipetrain.checkpoints.folder import CHECKPOINT_NAME, list_checkpoints, read_metadata
from pipetrain.checkpoints.progress import Progress
from pipetrain.schema import DataConfig, Tag, fields_with, flatten
from pipetrain.schema.paths import hide_path, map_text
from pipetrain.system.atomic_files import copy_file, replace_unchecked
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

# config.yaml has the planner's choice for these, and a checkpoint what was asked for.
_PLANNED_KEYS = ("pipeline.balance", "pipeline.devices", "pipeline.chunks")
_OPENINGS = {
    "metrics.jsonl": re.compile(rb'\{"event": "\w+", "epoch": .*"num_updates": '),
    "train.log": re.compile(rb"\d{4}-\d\d-\d\d [\d:,]+ [A-Z]+ "),
    "trace.json": re.compile(rb'\{"traceEvents": \[\{"ph": "M"'),
}


def upgrade_progress(
    progress: dict[str, Any],
    version: int,
    config: dict[str, Any],
    tensor_names: Collection[str],
    path: Path,
) -> dict[str, Any]:
    """Return the stored progress of the checkpoint at `path` with today's keys."""
    if version > 1:
        return progress
    progress = dict(progress)
    progress["optimizer_steps"] = progress.pop("adam_steps")
    for name in ("interval", "whole_epoch"):
        meter = progress[name] = dict(progress[name])
        meter["sums"] = {metric: meter.pop(metric) for metric in ("loss", "nll_loss")}
    progress["data_path"] = _absolute(config["data"]["path"] or "")
    if base := config["checkpoint"]["finetune_from_model"]:
        progress["base"] = [base, _absolute(base)]
    # Unlike a mean, a run's checkpoint has one of a run's names or the optimiser's state.
    has_state = not all(name.startswith(("model/", "codec/")) for name in tensor_names)
    progress["averaged"] = int(not has_state and not CHECKPOINT_NAME.fullmatch(path.resolve().name))
    return progress


def upgrade_train_checksum(
    progress: Progress, stored: DataConfig, data: DataConfig, batches: int, checksum: str
) -> str:
    """Return the checksum of a stored run's training data, which format 1 lacks.

    Such a run is taken to have had today's `data`, of that `checksum`, unless the same settings
    cut it into another number of `batches`.
    """
    if progress.train_checksum:
        return progress.train_checksum
    fields = fields_with(Tag.BATCHING)
    is_cut_alike = all(getattr(stored, field) == getattr(data, field) for field in fields)
    if is_cut_alike and progress.batches_per_epoch != batches:
        return "unknown"
    if (stored.path, stored.train_subset) != (data.path, data.train_subset):
        log.warning(f"this run was trained on {stored.train_subset} of {stored.path}; it goes on")
    return checksum


def find_unlisted_run_files(folder: Path) -> list[Path]:
    """Return the text files that a run wrote in a folder without a list of them.

    Such files lie beside a checkpoint, and have its settings or every release's first line.
    """
    configs = [read_metadata(path, "config") for path in list_checkpoints(folder)]
    if not any(configs):
        return []
    paths = [folder / name for name in _OPENINGS if _starts_with(folder / name, _OPENINGS[name])]
    if _holds_one_of(folder / "config.yaml", configs):
        paths.append(folder / "config.yaml")
    return paths


def separate_hard_links(folder: Path) -> None:
    """Give each checkpoint bytes of its own, so that copying onto one leaves the others."""
    for path in list_checkpoints(folder):
        if not path.is_symlink() and path.is_file() and path.stat().st_nlink > 1:
            log.info(f"{path} is a hard link, and becomes a file of its own")
            with replace_unchecked(path) as copy:
                copy_file(path, copy)
                shutil.copystat(path, copy)


def _absolute(name: str) -> str:
    return os.path.realpath(expand_home(name))


def _starts_with(path: Path, opening: re.Pattern[bytes]) -> bool:
    """Return whether `path` is a file whose first line starts with `opening`."""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(opening.match(file.readline(1 << 16)))
    return False


def _holds_one_of(path: Path, configs: list[dict[str, Any]]) -> bool:
    """Return whether a YAML file has all the settings of one of `configs`, and no comment."""

    def comparable(tree: dict[str, Any]) -> dict[str, Any]:
        return map_text(hide_path, flatten(tree)) | dict.fromkeys(_PLANNED_KEYS)

    with suppress(OSError, ValueError, yaml.YAMLError):
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        tree = yaml.safe_load(text)
        # Any # that is in no value starts a comment.
        if isinstance(tree, dict) and text.count("#") == str(tree).count("#"):
            return comparable(tree) in map(comparable, configs)
    return False
