"""Opening a `.pt` file without running anything that it names."""

import argparse
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.errors import UserError
from pipetrain.interop.early_torch import ForeignObject, read_early


class _Meter:
    """Stands in for the log counters that fairseq 0.9 and earlier pickled."""


_rebuild_array = np.zeros(0).__reduce__()[0]
_rebuild_scalar = np.int64(0).__reduce__()[0]

# Settings, and the NumPy counts that --eval-bleu leaves among the metrics.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *(type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")),
    # NumPy 2 renamed the module.
    *((_rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_rebuild_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_Meter, f"fairseq.meters.{kind}Meter") for kind in ("Average", "Time", "Stopwatch")),
]


def unpickle(path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot open the checkpoint {path}: {error.strerror}.") from None
    with file, torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch comments on the pickles that it then refuses.
        try:
            if not file.peek(2).startswith(b"PK"):
                return read_early(file)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except ForeignObject as error:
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
