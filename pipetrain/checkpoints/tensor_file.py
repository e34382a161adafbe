"""safetensors files, written and read a piece at a time.

The library writes only tensors that are all in memory, and reads by mapping the whole file.
"""

import json
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pipetrain.runtime.tensors import PIECE_ELEMENTS, TensorSource, TensorSpec

MAX_HEADER_BYTES = 32 << 20

_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
    **{torch.bool: "BOOL", torch.complex64: "C64"},
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}

Checksums = dict[str, str]
"""The CRC-32 of each tensor's bytes, in eight hexadecimal digits."""


def write_tensors(
    path: Path, source: TensorSource, metadata: Callable[[Checksums], Mapping[str, str]]
) -> None:
    """Stream tensors into a safetensors file, whose metadata is made from their checksums.

    The metadata's length must not depend on the checksums' values.
    """
    # The widest types first, so that every tensor is aligned.
    keys = sorted(source.specs, key=lambda key: (-source.specs[key].dtype.itemsize, key))
    entries, offset = {}, 0
    for key in keys:
        spec = source.specs[key]
        ends = [offset, offset + spec.nbytes]
        entries[key] = {"dtype": _NAMES[spec.dtype], "shape": spec.shape, "data_offsets": ends}
        offset += spec.nbytes
    checksums = dict.fromkeys(keys, "0" * 8)

    def header() -> bytes:
        text = json.dumps({"__metadata__": metadata(checksums), **entries}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with path.open("wb") as file:
        start = file.write(header())
        for key in keys:
            checksum = 0
            for piece in source.pieces(key):
                content = _bytes_of(piece)
                checksum = zlib.crc32(content, checksum)
                file.write(content)
            checksums[key] = f"{checksum:08x}"
        assert file.tell() == start + offset and len(header()) == start
        file.seek(0)
        file.write(header())


class TensorFile:
    """An open safetensors file. Replacing the file under its name changes nothing that is read."""

    def __init__(self, path: Path) -> None:
        """Read the header. A damaged one raises SafetensorError, ValueError or LookupError."""
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header would exceed the limit of {MAX_HEADER_BYTES >> 20} MiB")
        with safe_open(path, "np"):  # The library checks the header against the file's length.
            entries = json.loads(os.pread(self._descriptor, length, 8))
        self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
        self.specs: dict[str, TensorSpec] = {}
        self._offsets: dict[str, int] = {}
        for key, entry in entries.items():
            self.specs[key] = TensorSpec(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
            self._offsets[key] = 8 + length + entry["data_offsets"][0]

    def pieces(self, key: str) -> Iterator[Tensor]:
        """Yield a tensor's elements as flat pieces of bounded size."""
        spec = self.specs[key]
        for start in spec.starts:
            piece = torch.empty(min(PIECE_ELEMENTS, spec.size - start), dtype=spec.dtype)
            offset = self._offsets[key] + start * spec.dtype.itemsize
            if os.preadv(self._descriptor, [_bytes_of(piece)], offset) < piece.nbytes:
                raise OSError(0, f"the file of {key} became shorter while it was read")
            yield piece

    def checked_pieces(
        self, checksums: Checksums, damaged: Callable[[str], Exception], key: str
    ) -> Iterator[Tensor]:
        """Yield `pieces`, but raise `damaged(why)` in place of the last if the checksum differs."""
        checksum, left = 0, len(self.specs[key].starts)
        for piece in self.pieces(key):
            checksum, left = zlib.crc32(_bytes_of(piece), checksum), left - 1
            if not left and f"{checksum:08x}" != checksums[key]:
                raise damaged(f"{key} does not match its checksum")
            yield piece


def _bytes_of(piece: Tensor) -> Any:
    """Return a buffer over a tensor's bytes, which is writable if the tensor is contiguous."""
    return piece.contiguous().view(torch.uint8).numpy().data
