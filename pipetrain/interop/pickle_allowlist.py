"""All that a `.pt` file may name: what weights and settings are made of, and nothing that acts."""

import argparse
import codecs
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor


class Placeholder:
    """Stands in for an object that is never read, such as a counter for fairseq's log."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)


def _rebuild_scalar(dtype: Placeholder, content: bytes) -> Any:
    """Return a NumPy scalar as a Python number."""
    return np.frombuffer(content, str(dtype.arguments[0])).item()


ALLOWED: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": argparse.Namespace,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],
    **{f"builtins.{kind.__name__}": kind for kind in (set, dict, list)},
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **dict.fromkeys(["torch.device", "numpy.dtype", "numpy.ndarray"], Placeholder),
    # --eval-bleu leaves NumPy's counts among the metrics. NumPy 2 renamed their module.
    **{f"numpy.{core}.multiarray._reconstruct": Placeholder for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _rebuild_scalar for core in ("core", "_core")},
    **{f"fairseq.meters.{kind}Meter": Placeholder for kind in ("Average", "Time", "Stopwatch")},
}
"""Maps each name to what is called for it. torch's reader keeps its own for names it knows."""
