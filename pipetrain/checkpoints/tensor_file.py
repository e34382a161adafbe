"""safetensors files, written and read a piece at a time.

The library writes only tensors that are all in memory, and reads by mapping the whole file.
"""

import json
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from pipetrain.runtime.lane_writers import LaneWriteFailed, LaneWriters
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
    path: Path,
    source: TensorSource,
    metadata: Callable[[Checksums], Mapping[str, str]],
    lanes: LaneWriters | None = None,
) -> None:
    """Stream tensors into a safetensors file, whose metadata is made from their checksums.

    The metadata's length must not depend on the checksums' values. Those of `lanes` that share
    the file write their own tensors, and the file's bytes are the same either way.
    """
    layout = _Layout(source.specs, metadata)
    if lanes:
        with suppress(LaneWriteFailed):
            return _write_with_lanes(path, source, layout, lanes)
        path.unlink()  # Another host may yet send its copy of that file.
    with path.open("wb") as file:
        file.write(layout.blank_header)
        checksums = {key: _write_tensor(file, source.pieces(key)) for key in layout.ranges}
        assert file.tell() == layout.size
        file.seek(0)
        file.write(layout.header(checksums))


def checksum_of(source: TensorSource, key: str) -> int:
    """Read a tensor, and return its CRC-32."""
    checksum = 0
    for piece in source.pieces(key):
        checksum = zlib.crc32(_bytes_of(piece), checksum)
    return checksum


def format_checksums(checksums: Mapping[str, int]) -> Checksums:
    return {key: f"{checksum:08x}" for key, checksum in checksums.items()}


def spec_entry(spec: TensorSpec) -> dict[str, Any]:
    """Return a tensor's type and shape as a header has them."""
    return {"dtype": _NAMES[spec.dtype], "shape": spec.shape}


def entry_spec(entry: Mapping[str, Any]) -> TensorSpec:
    return TensorSpec(tuple(entry["shape"]), _DTYPES[entry["dtype"]])


class _Layout:
    """The header of a file, and the range of bytes that each tensor takes in it."""

    def __init__(
        self, specs: Mapping[str, TensorSpec], metadata: Callable[[Checksums], Mapping[str, str]]
    ) -> None:
        self._metadata = metadata
        self._entries: dict[str, dict[str, Any]] = {}
        offset = 0
        # The widest types first, so that every tensor is aligned.
        for key, spec in sorted(specs.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
            ends = [offset, offset + spec.nbytes]
            self._entries[key] = spec_entry(spec) | {"data_offsets": ends}
            offset += spec.nbytes
        self.blank_header = self._encode(dict.fromkeys(specs, 0))
        start = len(self.blank_header)
        self.size = start + offset
        self.ranges = {
            key: range(*(start + end for end in entry["data_offsets"]))
            for key, entry in self._entries.items()
        }

    def header(self, checksums: Mapping[str, int]) -> bytes:
        """Return the header that takes the place of the blank one."""
        header = self._encode(checksums)
        assert len(header) == len(self.blank_header)
        return header

    def _encode(self, checksums: Mapping[str, int]) -> bytes:
        in_order = format_checksums({key: checksums[key] for key in self._entries})
        text = json.dumps({"__metadata__": self._metadata(in_order), **self._entries}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def _write_with_lanes(
    path: Path, source: TensorSource, layout: _Layout, lanes: LaneWriters
) -> None:
    """Have the lanes that share the file write their tensors, and write all the rest here."""
    theirs, checksums = lanes.find_writable(path, layout.ranges), {}
    with path.open("r+b") as file:
        file.write(layout.blank_header)
        file.truncate(layout.size)
    with (
        lanes.writing(path, {key: layout.ranges[key] for key in theirs}) as report,
        _open_to_overwrite(path) as file,
    ):
        for key, place in layout.ranges.items():
            if key not in theirs:
                file.seek(place.start)
                checksums[key] = _write_tensor(file, source.pieces(key))
                assert file.tell() == place.stop
    # Only a file that is opened anew is sure to show what other hosts have written.
    with _open_to_overwrite(path) as file:
        for offset, content in [*report.edges, (0, layout.header(checksums | report.checksums))]:
            file.seek(offset)
            file.write(content)
    lanes.check_arrival(path, report)


def _open_to_overwrite(path: Path) -> BinaryIO:
    """Open a file to write into, without emptying it. This host then never reads a page of it."""
    return os.fdopen(os.open(path, os.O_WRONLY), "wb")


def _write_tensor(file: BinaryIO, pieces: Iterator[Tensor]) -> int:
    """Write a tensor's pieces at the file's position, and return their CRC-32."""
    checksum = 0
    for piece in pieces:
        content = _bytes_of(piece)
        checksum = zlib.crc32(content, checksum)
        file.write(content)
    return checksum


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
            self.specs[key] = entry_spec(entry)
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
