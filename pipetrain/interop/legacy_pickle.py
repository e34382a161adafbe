"""Reading the layout that torch.save wrote before 1.6, which recent releases cannot read safely.

The file is five pickles (a magic number, a version, the platform, the object, the keys of its
storages), and then each storage's length and bytes.
"""

import argparse
import os
import pickle
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor

from pipetrain.interop.pickle_allowlist import ALLOWED, Placeholder

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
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


class ForbiddenObjectError(pickle.UnpicklingError):
    """Raised, with the name, when a file names something that the allowlist lacks."""


class _Unpickler(pickle.Unpickler):
    """Reads one pickle, and allocates the storages that it refers to without filling them."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        allowed = ALLOWED.get(f"{module.replace('__builtin__', 'builtins')}.{name}")
        # A pickle can set attributes of what it names, so it gets a subclass or a wrapper.
        if isinstance(allowed, type) and issubclass(allowed, argparse.Namespace | Placeholder):
            return type(name, (allowed,), {})
        if allowed:
            return partial(allowed)
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name.removesuffix("Storage")]
        raise ForbiddenObjectError(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> Tensor:
        """Return the storage that a tensor refers to. Together they must fit into the file."""
        kind, dtype, key, _, length, view = reference
        if key not in self.storages:
            self._bytes_left -= length * dtype.itemsize
            if kind != "storage" or view is not None or self._bytes_left < 0:
                raise pickle.UnpicklingError("a storage that is not in the file")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def read_legacy(file: BinaryIO) -> Any:
    """Return the saved object. Damaged bytes raise errors of almost any type."""
    magic, _, platform = (_Unpickler(file).load() for _ in range(3))
    if magic != _MAGIC or not platform["little_endian"]:
        raise pickle.UnpicklingError("not a file of torch's")
    reader = _Unpickler(file)
    content, keys = reader.load(), _Unpickler(file).load()
    if sorted(keys) != sorted(reader.storages):
        raise pickle.UnpicklingError("storages are missing")
    for storage in map(reader.storages.__getitem__, keys):
        length = int.from_bytes(file.read(8), "little")
        read = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (length, read) != (len(storage), storage.nbytes):
            raise pickle.UnpicklingError("a storage is cut short")
    return content
