"""Whether a command goes on with the run that its folder holds. Any other would overwrite it."""

import logging
import os
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipetrain.checkpoints.folder import checkpoints_in, stored_progress
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.data.corpora.split import Split
from pipetrain.data.training_data import folders
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.repository import HUB
from pipetrain.loading.batches import Loader
from pipetrain.schema import Config, DataConfig
from pipetrain.schema.paths import hidden

log = logging.getLogger(__name__)

_ELSEWHERE = "Choose another --save-dir."
_BATCH_KEYS = ("max_tokens", "batch_size", "required_batch_size_multiple", "truncate_source")


def check_one_run(folder: Path, own: Checkpoint) -> None:
    """Every file that saving may replace or remove. A link is replaced, and its target stays."""
    for path in checkpoints_in(folder):
        if not path.is_symlink() and not _belongs(path, own.run):
            raise UserError(
                f"{path} is not from the run that {folder} holds, and training could replace it. "
                "Rename it, or move it away."
            )


def check_base(own: Checkpoint | None, config: Config) -> None:
    """--finetune-from-model starts a new run, unless the folder's run started from that model."""
    name, folder = config.checkpoint.finetune_from_model, config.checkpoint.save_dir
    if not name:
        return
    place = _place(name)
    if own and own.tokenizer:
        earlier = own.progress.base or [own.config.checkpoint.finetune_from_model or ""]
        known = [*earlier, earlier[0] and _place(earlier[0])]
        if {hidden(name), hidden(place)} & set(map(hidden, known)):
            return
    elif own and not _lies_in(name, folder):  # fairseq would resume, too.
        log.warning(f"{folder} holds a run of fairseq's, so --finetune-from-model does not apply")
        return
    elif not own and place != os.path.realpath(folder):
        return
    raise UserError(
        f"--finetune-from-model {name} starts a new run, but {folder} holds a model already. "
        f"{_ELSEWHERE}" + bool(own) * "\n  To resume the run that is there, leave the flag out."
    )


def check_restored(own: Checkpoint, restored: Checkpoint, name: str, folder: Path) -> None:
    if own.tokenizer and own.run != restored.run and not _lies_in(name, folder):
        raise UserError(
            f"--restore-file {name} is from another run than the one in {folder}, and would "
            f"overwrite that. {_ELSEWHERE}"
        )


def _check_data(own: Checkpoint, config: Config, train: Loader, checksum: str) -> None:
    """The same text may move, and the same files may change; but not both."""
    stored, before, now = own.progress, own.config.data, config.data
    if not own.tokenizer or stored.train_checksum == checksum:
        return
    there = stored.data_path or _places(before)
    if (hidden(there), before.train_subset) == (hidden(_places(now)), now.train_subset):
        if stored.train_checksum:
            log.warning("the training data has changed since this run was saved; it goes on")
        return
    # Without a checksum, only another number of batches proves other data.
    cut_alike = all(getattr(before, key) == getattr(now, key) for key in _BATCH_KEYS)
    if stored.train_checksum or (
        cut_alike and stored.batches_per_epoch != len(train.batches_of(1))
    ):
        folder = config.checkpoint.save_dir
        raise UserError(
            f"{folder} holds a run on other data: {before.train_subset} of {there}. {_ELSEWHERE}\n"
            f"  There, --finetune-from-model {folder} starts from its weights, and --restore-file "
            "from one of its checkpoints with the optimiser's state."
        )
    log.warning(f"this run was trained on {before.train_subset} of {before.path}; it goes on")


def identify(
    progress: Progress, own: Checkpoint | None, config: Config, train: Loader, valid: list[Split]
) -> Progress:
    """Check the data against the folder's run, and note what later commands are checked against."""
    checksum, name = _checksums(train.mixture.parts), config.checkpoint.finetune_from_model
    if own:
        _check_data(own, config, train, checksum)
    earlier = own and (own.progress.base or _names(own.config.checkpoint.finetune_from_model))
    progress.run = own.run if own and own.tokenizer else uuid.uuid4().hex
    progress.base = earlier or _names(name)
    progress.data_path, progress.train_checksum = _places(config.data), checksum
    progress.averaged = 0
    if valid:
        progress.valid_checksum = _checksums(valid)
    return progress


def _lies_in(name: str, folder: str | Path) -> bool:
    inside = Path(os.path.realpath(folder))
    return inside in (Path(_place(name)), Path(_place(name)).parent)


def _belongs(path: Path, run: str) -> bool:
    if progress := stored_progress(path):
        return progress.get("run", "") in ("", run)
    if not path.is_file():
        return False
    with path.open("rb") as file:  # One of ours that is damaged may go.
        start = file.read(64)
    return not start or (b'{"__metadata__"' in start and b'"format":' not in start)


def _names(name: str | None) -> list[str]:
    return [name, _place(name)] if name else []


def _place(name: str) -> str:
    return name if name.startswith(HUB) else os.path.realpath(Path(name).expanduser())


def _places(data: DataConfig) -> str:
    return ":".join(_place(own.path or "") for own in folders(data))


def _checksums(splits: Sequence[Split]) -> str:
    return " ".join(map(_checksum, splits))


def _checksum(split: Split) -> str:
    checksum = 0
    for side in (split.source, split.target):
        for block in side.blocks():
            checksum = zlib.crc32(block.astype(np.int32).data, checksum)
    return f"{len(split)}:{checksum:08x}"
