"""Opening a `.pt` file without running anything that it names."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from pipetrain.errors import UserError
from pipetrain.interop.legacy_pickle import ForbiddenObjectError, read_legacy
from pipetrain.interop.pickle_allowlist import ALLOWED


def unpickle(path: Path) -> Any:
    """Return what torch.save wrote, in either of its layouts, if the allowlist covers all of it."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot open the checkpoint {path}: {error.strerror}.") from None
    allowed: list[Any] = [(value, name) for name, value in ALLOWED.items()]
    with file, torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch comments on the pickles that it then refuses.
        try:
            if not file.peek(2).startswith(b"PK"):
                return read_legacy(file)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except ForbiddenObjectError as error:
            refused = str(error)
        except Exception as error:  # Damaged bytes raise errors of almost any type.
            if isinstance(error, MemoryError) or "CPUAllocator" in str(error):
                raise
            refused = "".join(re.findall(r"GLOBAL (\S+)", str(error))[:1])
    if refused:
        raise UserError(
            f"{path} holds an object of type {refused}; expected only weights and settings. "
            "Loading it could run code, so it was not loaded. If you trust the file, open it "
            "where it was made and save it again without that object."
        )
    raise UserError(
        f"{path} is truncated, damaged or not a checkpoint; expected a file that "
        "torch.save wrote. Copy or download it again."
    )
