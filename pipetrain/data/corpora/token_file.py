"""Reads the ids in a `.bin` file, which someone may empty or rewrite during a run.

A memory map would then end the process with SIGBUS. So a small file is read whole, and a large one
is read with system calls and checked after each.
"""

import logging
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipetrain.data.text import refuse_unreadable
from pipetrain.errors import RunError

log = logging.getLogger(__name__)

MAX_IN_MEMORY_BYTES = 32 << 20
_BLOCK_BYTES = 8 << 20
_READS_BETWEEN_CHECKS = 64


class TokenFile:
    """A flat array of token ids on disk, which never gives ids from a file that has changed."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self._dtype = path, dtype
        self._in_memory: np.ndarray | None = None
        self._crc: int | None = None
        self._is_watched, self._reads = True, 0
        with refuse_unreadable(path):
            self._descriptor = os.open(path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            self._stamp = _stamp(os.fstat(self._descriptor))
        self.bytes = self._stamp[0]
        if self.bytes <= MAX_IN_MEMORY_BYTES:
            self._load()

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the ids between two positions."""
        if self._in_memory is None:
            width = self._dtype.itemsize
            return np.frombuffer(self._read_bytes(start * width, stop * width), self._dtype)
        self._reads += 1
        if self._is_watched and not self._reads % _READS_BETWEEN_CHECKS:
            self._warn_if_changed()
        return self._in_memory[start:stop]

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all ids in order, a few million at a time."""
        count, step = self.bytes // self._dtype.itemsize, _BLOCK_BYTES // self._dtype.itemsize
        is_first_pass, crc = self._in_memory is None and self._crc is None, 0
        for start in range(0, count, step):
            block = self.read(start, min(start + step, count))
            if is_first_pass:
                crc = zlib.crc32(block.data, crc)
            yield block
        if is_first_pass:
            self._crc = crc

    def load_into_memory(self) -> None:
        """Keep the ids in memory, whatever becomes of the file."""
        if self._in_memory is None:
            self._load()
        self._is_watched = False

    def _load(self) -> None:
        """Read the whole file into memory, and close it."""
        raw = b"".join(self._read_bytes(*span) for span in self._block_ranges())
        self._in_memory = np.frombuffer(raw, self._dtype, len(raw) // self._dtype.itemsize)
        self._close()

    def _block_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop, in bytes, of each block of the file."""
        for start in range(0, self.bytes, _BLOCK_BYTES):
            yield start, min(start + _BLOCK_BYTES, self.bytes)

    def _read_bytes(self, start: int, stop: int) -> bytes:
        """Read a range of bytes, and fail if the file's content has changed since it was opened."""
        try:
            raw = os.pread(self._descriptor, stop - start, start)
            stamp = _stamp(os.fstat(self._descriptor))
            if stamp == self._stamp and len(raw) == stop - start:
                return raw
            # `touch` changes the date alone, and must not end a run.
            if stamp[0] == self.bytes and self._crc == self._current_crc():
                self._stamp = stamp
                return self._read_bytes(start, stop)
        except OSError as error:
            raise RunError(f"cannot read {self.path} any more: {error.strerror}.") from None
        raise RunError(
            f"{self.path} changed while it was being read. Run the same command again once the "
            "file is complete; a run resumes from its last checkpoint."
        )

    def _current_crc(self) -> int:
        crc = 0
        for start, stop in self._block_ranges():
            crc = zlib.crc32(os.pread(self._descriptor, stop - start, start), crc)
        return crc

    def _warn_if_changed(self) -> None:
        with suppress(OSError):  # A file that was moved or removed needs no warning.
            if _stamp(self.path.stat()) != self._stamp:
                self._is_watched = False
                log.warning(f"{self.path} has changed. This run keeps the ids that it began with.")


def _stamp(status: os.stat_result) -> tuple[int, int]:
    """Return a file's size and date, which change when it is rewritten."""
    return status.st_size, status.st_mtime_ns
