"""The file in a run's folder that holds its frozen weights once, so that no save repeats them.

A checkpoint that leaves them out still has their checksums, and the file's name is made from those.
So no checkpoint is ever read together with other frozen weights than its own.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError

from pipetrain.checkpoints.folder import BEST, CHECKPOINT_NAME, LAST
from pipetrain.checkpoints.tensor_file import (
    Checksums,
    TensorFile,
    entry_spec,
    spec_entry,
    write_tensors,
)
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.lane_writers import LaneWriters
from pipetrain.runtime.tensors import TensorSource, TensorSpec

NEEDS = "frozen_file"
"""The key in a checkpoint's metadata that names the file with the weights that it leaves out."""

_TENSORS = "frozen_tensors"
_NAME = re.compile(r"frozen_[0-9a-f]{16}\.safetensors")
_CONTENT = {"content": "frozen weights"}
_UNREADABLE = (OSError, SafetensorError, ValueError, LookupError, TypeError)


def frozen_name(checksums: Checksums) -> str:
    """Return the name of the file that holds the weights with these checksums."""
    digest = hashlib.sha256(json.dumps(checksums, sort_keys=True).encode())
    return f"frozen_{digest.hexdigest()[:16]}.safetensors"


def write_frozen(path: Path, weights: TensorSource, lanes: LaneWriters) -> None:
    """Write frozen weights straight into `path`."""
    write_tensors(path, weights, lambda sums: _CONTENT | {"checksums": json.dumps(sums)}, lanes)


def read_frozen(path: Path, checksums: Checksums) -> TensorSource:
    """Open the frozen file of a run that is going on. It stays readable even if it is removed."""
    file = TensorFile(path)

    def damaged(why: str) -> RunError:
        return RunError(f"{path} was damaged during the run: {why}.")

    return TensorSource(file.specs, partial(file.checked_pieces, checksums, damaged))


def is_frozen_file(file: TensorFile) -> bool:
    return _CONTENT.items() <= file.metadata.items()


def describe_frozen(specs: Mapping[str, TensorSpec], checksums: Checksums) -> dict[str, str]:
    """Return the metadata of a checkpoint that leaves out the weights with these checksums."""
    tensors = {key: spec_entry(specs[key]) for key in checksums}
    return {NEEDS: frozen_name(checksums), _TENSORS: json.dumps(tensors)}


def open_frozen(
    checkpoint: Path, metadata: Mapping[str, str], damaged: Callable[[Path, str], Exception]
) -> TensorSource:
    """Return the weights that a checkpoint leaves out. If they are not found, reading one raises.

    A finished run may have removed the frozen file, but has the same weights in its best and last.
    """
    specs = {key: entry_spec(entry) for key, entry in dict(json.loads(metadata[_TENSORS])).items()}
    of_all = json.loads(metadata["checksums"])
    checksums = {key: of_all[key] for key in specs}
    name, folders = frozen_name(checksums), (checkpoint.resolve().parent, checkpoint.parent)
    if metadata[NEEDS] != name:
        raise damaged(checkpoint, "its header does not match the name of its frozen weights")
    for path in (folder / each for each in (name, LAST, BEST) for folder in folders):
        with suppress(*_UNREADABLE):
            if _lists(file := TensorFile(path), specs, checksums):
                pieces = partial(file.checked_pieces, checksums, partial(damaged, path))
                return TensorSource(specs, pieces)

    def refuse(key: str) -> NoReturn:
        exists = any(os.path.lexists(folder / name) for folder in folders)
        raise UserError(
            f"{checkpoint} holds only what training changes. Its frozen weights are in {name}, "
            f"which {'is damaged or unreadable' if exists else 'is not in the same folder'}.\n"
            f"  Copy that file from the run's folder to {folders[0]}. If the run has finished, its "
            f"{LAST} will do in its place."
        )

    return TensorSource(specs, refuse)


def holds_frozen(path: Path, weights: TensorSource, checksums: Checksums) -> bool:
    """Read all of a frozen file, and return whether it has exactly these weights."""
    with suppress(*_UNREADABLE):
        file = TensorFile(path)
        if _lists(file, weights.specs, checksums):
            for key in checksums:
                for _ in file.checked_pieces(checksums, ValueError, key):
                    pass
            return True
    return False


def needed_frozen_name(path: Path) -> str | None:
    """Return the name of the frozen file that a readable checkpoint needs, if it needs one."""
    with suppress(*_UNREADABLE):
        return TensorFile(path).metadata.get(NEEDS)
    return None


def remove_unneeded_frozen(folder: Path, in_use: str | None) -> None:
    """Remove the frozen files, other than `in_use`, that no file in the folder needs.

    A copy that a user has made there counts too, under whatever name.
    """
    unneeded = {path.name for path in folder.glob("frozen_*") if _NAME.fullmatch(path.name)}
    unneeded -= {in_use}
    if not unneeded:
        return
    for path in filter(Path.is_file, folder.iterdir()):
        try:
            unneeded -= {TensorFile(path).metadata.get(NEEDS)}
        except _UNREADABLE:
            if CHECKPOINT_NAME.fullmatch(path.name):  # It may be readable again later.
                return
    for name in unneeded:
        with suppress(*_UNREADABLE):
            if is_frozen_file(TensorFile(folder / name)):
                (folder / name).unlink()


def _lists(file: TensorFile, specs: Mapping[str, TensorSpec], checksums: Checksums) -> bool:
    """Return whether a file's header has tensors with these keys, shapes and checksums."""
    listed = dict(json.loads(file.metadata["checksums"]))
    return specs.items() <= file.specs.items() and checksums.items() <= listed.items()
