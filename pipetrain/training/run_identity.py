"""Checks that a command goes on with the run that its folder holds, and would not overwrite it.

Throughout, `existing` is the latest checkpoint in the run's folder.
"""

import logging
import os
import uuid
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pipetrain.checkpoints.folder import list_checkpoints, read_metadata
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.upgrading import upgrade_train_checksum
from pipetrain.data.corpora.split import Split
from pipetrain.data.folders import folder_configs
from pipetrain.errors import UserError
from pipetrain.loading.batches import Loader
from pipetrain.schema import KEYS, Config, DataConfig, Tag
from pipetrain.schema.paths import hide_path, map_text
from pipetrain.schema.rules import TEACHER_KEYS
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_ADVICE = "Choose another --save-dir."


def check_single_run(folder: Path, existing: Checkpoint) -> None:
    """Refuse a folder in which saving could replace or remove a file of another origin."""
    for path in list_checkpoints(folder):
        # A link is itself replaced, and its target stays.
        if not path.is_symlink() and not _may_be_of_run(path, existing.run_id):
            raise UserError(
                f"{path} is not from the run that {folder} holds, and training could replace it. "
                "Rename it, or move it away."
            )


def check_base_model(existing: Checkpoint | None, config: Config) -> None:
    """Refuse --finetune-from-model into a folder with a model, unless its run began from that."""
    name, folder = config.checkpoint.finetune_from_model, config.checkpoint.save_dir
    if not name:
        return
    message = (
        f"--finetune-from-model {name} starts a new run, but {folder} holds a model already. "
        f"{_ADVICE}"
    )
    if not existing:
        if _resolve(name) == os.path.realpath(folder):
            raise UserError(message)
        return
    if not existing.is_from_fairseq:
        spellings = existing.progress.base
        spellings = [*spellings, *map(_resolve, spellings[:1])]  # Both folders may have moved.
        if {hide_path(name), hide_path(_resolve(name))} & set(map(hide_path, spellings)):
            return
    elif not _lies_in(name, folder):  # fairseq would resume, too.
        log.warning(f"{folder} holds a run of fairseq's, so --finetune-from-model does not apply")
        return
    raise UserError(f"{message}\n  To resume the run that is there, leave the flag out.")


def check_same_preference(existing: Checkpoint, config: Config) -> None:
    """Refuse to switch --preference within a run, whose best model was picked by another loss."""
    before, now = existing.config.data.preference, config.data.preference
    if before != now and not existing.is_from_fairseq:
        folder = config.checkpoint.save_dir
        kind = f"with --preference {before}" if before else "without --preference"
        raise UserError(
            f"{folder} holds a run {kind}, which this command would overwrite. {_ADVICE}\n"
            f"  There, --finetune-from-model {folder} starts from its weights."
        )


def check_same_directions(existing: Checkpoint, config: Config) -> None:
    """Refuse to switch --both-directions within a run."""
    before, folder = existing.config.data.both_directions, config.checkpoint.save_dir
    if before and not config.data.both_directions:
        raise UserError(
            f"{folder} holds a run with --both-directions. To go on in the forward direction "
            f"alone, give --both-directions-epochs {max(1, existing.progress.epoch - 1)}."
        )
    if config.data.both_directions and not before:
        raise UserError(
            f"{folder} holds a run without --both-directions, which this command would overwrite. "
            f"{_ADVICE}\n  There, --finetune-from-model {folder} starts from its weights."
        )


def check_same_teacher(existing: Checkpoint | None, config: Config) -> None:
    """Refuse a command that names another teacher or other text for it than the folder's run."""
    if not existing or existing.is_from_fairseq:
        return
    stored, data, folder = existing.config.data, config.data, config.checkpoint.save_dir
    if not (stored.teacher or data.teacher):
        return
    advice = f"{_ADVICE}\n  There, --finetune-from-model {folder} starts from its weights."
    for key in (KEYS[name] for name in ("data.teacher", *TEACHER_KEYS)):
        before, now = key.get(existing.config), key.get(config)
        spellings = [before, now]
        if key.has(Tag.PATH) and before != now:
            spellings = [map_text(_resolve, value) for value in spellings]
        if spellings[0] != spellings[1]:
            kind = f"with {key.as_flag(before)}" if before else f"without {key.flags[0]}"
            raise UserError(
                f"{folder} holds a run {kind}, which this command would overwrite. {advice}"
            )
    is_same_path = hide_path(existing.progress.data_path) == hide_path(_data_paths(data))
    if not is_same_path or stored.train_subset != data.train_subset:
        raise UserError(
            f"{folder} holds a run on other data: {stored.train_subset} of "
            f"{existing.progress.data_path}. {advice}"
        )


def check_scorer_is_given(stored: Checkpoint, given: Collection[str]) -> None:
    """Refuse to go on without the run's --scorer, which config.yaml would then lose."""
    if stored.config.validation.scorer and "validation.scorer" not in given:
        raise UserError(
            "the run has a --scorer, and a checkpoint holds no command. Give it again, or the "
            "run's config.yaml as --config. To go on without it, add validation.scorer=null."
        )


def check_restore_file(existing: Checkpoint, restored: Checkpoint, name: str, folder: Path) -> None:
    """Refuse a --restore-file from another run than the folder's."""
    is_same_run = existing.run_id == restored.run_id or _lies_in(name, folder)
    if not (is_same_run or existing.is_from_fairseq):
        raise UserError(
            f"--restore-file {name} is from another run than the one in {folder}, and would "
            f"overwrite that. {_ADVICE}"
        )


def identify_run(
    progress: Progress,
    existing: Checkpoint | None,
    config: Config,
    train: Loader,
    valid: list[Split],
) -> Progress:
    """Check the data against the folder's run, and note the run's id, base model and data."""
    checksum, base = split_checksums(train.mixture.parts), config.checkpoint.finetune_from_model
    if existing and not existing.is_from_fairseq:
        _check_same_data(existing, config, train, checksum)
        progress.run = existing.run_id
    else:
        progress.run = uuid.uuid4().hex
    if existing and existing.progress.base:
        progress.base = existing.progress.base
    else:
        progress.base = [base, _resolve(base)] if base else []
    progress.data_path, progress.train_checksum = _data_paths(config.data), checksum
    progress.averaged = 0
    if valid:
        progress.valid_checksum = split_checksums(valid)
    return progress


def _check_same_data(existing: Checkpoint, config: Config, train: Loader, checksum: str) -> None:
    """Refuse training data that differs from the run's both in its path and in its content."""
    progress, stored, data = existing.progress, existing.config.data, config.data
    batches = len(train.batches_of(1))
    if upgrade_train_checksum(progress, stored, data, batches, checksum) == checksum:
        return
    is_same_path = hide_path(progress.data_path) == hide_path(_data_paths(data))
    if not is_same_path or stored.train_subset != data.train_subset:
        folder = config.checkpoint.save_dir
        raise UserError(
            f"{folder} holds a run on other data: {stored.train_subset} of {progress.data_path}. "
            f"{_ADVICE}\n"
            f"  There, --finetune-from-model {folder} starts from its weights, and --restore-file "
            "from one of its checkpoints with the optimiser's state."
        )
    log.warning("the training data has changed since this run was saved; it goes on")


def _may_be_of_run(path: Path, run_id: str) -> bool:
    """Return whether a file is a checkpoint of this run or of no named run, or a damaged one."""
    if progress := read_metadata(path, "progress"):
        return progress.get("run", "") in ("", run_id)
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    # Hugging Face's metadata starts with "format".
    return not start or (b'{"__metadata__"' in start and b'"format":' not in start)


def _lies_in(name: str, folder: str | Path) -> bool:
    """Return whether a model's name stands for `folder`, or for a file in it."""
    path = Path(_resolve(name))
    return Path(os.path.realpath(folder)) in (path, path.parent)


def _resolve(name: str) -> str:
    """Return a path as an absolute one without links, and an address such as hf://A/B as it is."""
    return name if "://" in name else os.path.realpath(expand_home(name))


def _data_paths(data: DataConfig) -> str:
    """Return the absolute paths of all corpora, with colons between them."""
    return ":".join(_resolve(corpus.path or "") for corpus in folder_configs(data))


def split_checksums(splits: Sequence[Split]) -> str:
    """Return the number of pairs and the CRC-32 of the token ids, for each split."""
    entries = []
    for split in splits:
        checksum = 0
        for side in split.sides:
            for block in side.blocks():
                checksum = zlib.crc32(block.astype(np.int32).data, checksum)
        entries.append(f"{len(split)}:{checksum:08x}")
    return " ".join(entries)
