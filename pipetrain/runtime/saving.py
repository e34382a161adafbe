"""A lane's own part in a save: writing its tensors straight into their places in the file.

The leader starts the work, and then asks until it is done. It runs in a thread of its own, so every
request is answered soon, and no watchdog takes a slow disk for a frozen lane.

A network file system may send a whole page for one changed byte, and so undo what another host
wrote there. A lane therefore writes only the pages that it fills, and hands the leader its edges:

    tensors   |     lane 0      |          lane 1           |   lane 0   |
    pages     |       |       |       |       |       |       |       |
    writer     lane 0  lane 0  leader  lane 1  lane 1  leader  lane 0  leader
"""

import os
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pipetrain.runtime.weights import Weights

# Writes end at multiples of this in the file, which lets the system cache them in large pages.
_BLOCK_BYTES = 4 << 20
_WRITEBACK_BYTES = 32 << 20
_MAX_BUFFERS = 1024  # In one system call.
_SAMPLE_BYTES = 64


class SaveRequest(Protocol):
    """What the leader asks of a lane during a save. Plain data, as is the answer."""

    def run(self, weights: Weights, lane: int, replica: int) -> Any: ...


class Extent(NamedTuple):
    """Tensors of one lane that follow each other in a file."""

    keys: list[str]
    start: int
    """The offset of the first tensor."""
    first_page: int
    """The offset at which the pages that they fill begin."""
    end_of_pages: int


@dataclass
class WriteReport:
    """What a lane has done with its extents."""

    checksums: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each tensor."""
    edges: list[tuple[int, bytes]] = field(default_factory=list)
    """The bytes that are left for the leader to write, with their offsets."""
    samples: list[tuple[int, bytes]] = field(default_factory=list)
    """A few written bytes of each extent, by which the leader can tell that it has arrived."""
    errno: int = 0
    """Why the lane could not write, or 0."""


class FindFile(NamedTuple):
    """Asks whether the lane can write the very file that the leader has made."""

    path: Path
    token: bytes
    """The file's content, which is random: a file of that name on another disk has other bytes."""

    def run(self, weights: Weights, lane: int, replica: int) -> bool:
        with suppress(OSError), self.path.open("r+b") as file:
            return file.read(len(self.token) + 1) == self.token
        return False


class StartWriting(NamedTuple):
    """Has the lane begin to write its extents. The tensors must not change until it is done."""

    path: Path | None
    """None asks for the checksums alone."""
    extents: list[Extent]

    def run(self, weights: Weights, lane: int, replica: int) -> None:
        if torch.device(weights.device).type == "cuda":
            torch.cuda.synchronize(weights.device)  # The new thread is not on the lane's stream.
        report = weights.write_report = Future()

        def write() -> None:
            try:
                report.set_result(_write_extents(weights, self.path, self.extents))
            except OSError as error:
                report.set_result(WriteReport(errno=error.errno or -1))
            except BaseException as error:
                report.set_exception(error)

        threading.Thread(target=write, name=f"saving lane {lane}").start()


class AwaitReport(NamedTuple):
    """Asks for the report of `StartWriting`. The answer is None if the lane is still at work."""

    seconds: float

    def run(self, weights: Weights, lane: int, replica: int) -> WriteReport | None:
        assert weights.write_report
        done, _ = wait([weights.write_report], self.seconds)
        return weights.write_report.result() if done else None


def _write_extents(weights: Weights, path: Path | None, extents: list[Extent]) -> WriteReport:
    """Write the extents' whole pages, and put them on the disk."""
    report, reader = WriteReport(), _HostReader(weights)
    if path is None:
        for extent in extents:
            for _ in reader.pieces(extent, report.checksums):
                pass
        return report
    descriptor = os.open(path, os.O_WRONLY)
    try:
        for extent in extents:
            _write_extent(descriptor, extent, reader.pieces(extent, report.checksums), report)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return report


def _write_extent(
    descriptor: int, extent: Extent, pieces: Iterator[memoryview], report: WriteReport
) -> None:
    """Write the part of `pieces` that fills pages, and add the rest to the report's edges."""
    offset, written, sent_to_disk = extent.start, extent.first_page, extent.first_page
    head, tail, block, sample = bytearray(), bytearray(), [], None
    for piece in pieces:
        first, end = (max(0, edge - offset) for edge in (extent.first_page, extent.end_of_pages))
        head += piece[:first]
        tail += piece[end:]
        if body := piece[first:end]:
            block.append(body)
            if any(body[:_SAMPLE_BYTES]):  # What never arrives reads as zeros.
                sample = offset + first, bytes(body[:_SAMPLE_BYTES])
        offset += len(piece)
        if offset % _BLOCK_BYTES == 0:
            written, block = _write_at(descriptor, block, written), []
        if written - sent_to_disk >= _WRITEBACK_BYTES:
            _start_writeback(descriptor)
            sent_to_disk = written
    _write_at(descriptor, block, written)
    report.edges += [(extent.start, bytes(head)), (extent.end_of_pages, bytes(tail))]
    if sample:
        report.samples.append(sample)


def _write_at(descriptor: int, buffers: list[memoryview], offset: int) -> int:
    """Write the buffers one after the other, and return the offset at which they end."""
    left = deque(buffers)
    while left:
        count = os.pwritev(descriptor, list(islice(left, _MAX_BUFFERS)), offset)
        offset += count
        while left and count >= len(left[0]):
            count -= len(left.popleft())
        if count:  # The system has taken only a part of this one.
            left[0] = left[0][count:]
    return offset


def _start_writeback(descriptor: int) -> None:
    """Have the disk begin on what is written, and free the cache of what it has finished.

    The next bytes then reuse those pages, which is much faster than finding new ones.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class _HostReader:
    """Gives the bytes of a lane's tensors: in place on a CPU, and through one buffer from a GPU."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._pinned: Tensor | None = None
        if torch.device(weights.device).type == "cuda":
            torch.cuda.set_device(weights.device)  # A new thread would use GPU 0.
            self._pinned = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)

    def pieces(self, extent: Extent, checksums: dict[str, int]) -> Iterator[memoryview]:
        """Yield the bytes of an extent's tensors, and note their checksums.

        A piece lies within one block of the file, and is valid until the next block begins.
        """
        offset = extent.start
        for key in extent.keys:
            checksums[key], tensor = 0, self._weights.lookup(key)
            if not tensor.numel():
                continue
            rest = tensor.contiguous().view(-1).view(torch.uint8)
            while len(rest):
                if not threading.main_thread().is_alive():
                    raise SystemExit  # A process that is ending waits for this thread.
                start = offset % _BLOCK_BYTES
                piece, rest = rest[: _BLOCK_BYTES - start], rest[_BLOCK_BYTES - start :]
                if self._pinned is not None:
                    piece = self._pinned[start : start + len(piece)].copy_(piece)
                content = piece.numpy().data
                checksums[key] = zlib.crc32(content, checksums[key])
                offset += len(content)
                yield content
