"""The layout that torch.save wrote before torch 1.6, which recent releases no longer read safely.

It is five pickles (a magic number, a version, the platform, the object, the keys of its storages),
and then each storage's length and bytes.
"""

import argparse
import codecs
import os
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


class ForeignObject(pickle.UnpicklingError):
    """The file names something other than weights and settings. Its argument is the name."""


class _Unused:
    """Stands in for what is never read: counters for the log, mostly."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)


def _scalar(dtype: _Unused, content: bytes) -> Any:
    return np.frombuffer(content, str(dtype.arguments[0])).item()


_CLASSES: dict[str, type] = {
    "argparse.Namespace": argparse.Namespace,
    **{f"fairseq.meters.{kind}Meter": _Unused for kind in ("Average", "Time", "Stopwatch")},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],
    **{f"__builtin__.{kind.__name__}": kind for kind in (set, dict, list)},
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **dict.fromkeys(["torch.device", "numpy.dtype", "numpy.ndarray"], _Unused),
    **{f"numpy.{core}.multiarray._reconstruct": _Unused for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
}


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._room = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('builtins', '__builtin__')}.{name}"
        # A pickle can set attributes of what it names, so it gets nothing that others use.
        if path in _CLASSES:
            return type(name, (_CLASSES[path],), {})
        if path in _FUNCTIONS:
            return partial(_FUNCTIONS[path])
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        raise ForeignObject(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> Tensor:
        kind, dtype, key, _, length, view = reference
        if key not in self.storages:
            self._room -= length * dtype.itemsize
            if kind != "storage" or view is not None or self._room < 0:
                raise pickle.UnpicklingError("a storage that is not in the file")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def read_early(file: BinaryIO) -> Any:
    """Calls only what is listed here. Damaged bytes raise errors of almost any type."""
    magic, _, platform = (_Reader(file).load() for _ in range(3))
    if magic != _MAGIC or not platform["little_endian"]:
        raise pickle.UnpicklingError("not a file of torch's")
    reader = _Reader(file)
    content, keys = reader.load(), _Reader(file).load()
    if sorted(keys) != sorted(reader.storages):
        raise pickle.UnpicklingError("storages are missing")
    for storage in map(reader.storages.__getitem__, keys):
        length = int.from_bytes(file.read(8), "little")
        read = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (length, read) != (len(storage), storage.nbytes):
            raise pickle.UnpicklingError("a storage is cut short")
    return content
