"""Sends values to the other ranks of a gloo group, in the format of `wire`.

A receiver must know sizes ahead. So a frame of fixed size goes first, which is all that most
messages need, and the rest follows in a transfer of its own.
"""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.backends.native import wire

_FRAME = 1 << 14  # Bytes. Each transfer costs a handshake.
_TEAM_FRAME = 1 << 11  # Smaller, since every rank gets every rank's.
_LARGE = 1 << 16  # Bytes. Copying a larger tensor into its message costs more than a handshake.


class Channel:
    """Carries values from rank to rank, in order and through host memory."""

    def __init__(self, group: Any, on_failure: Callable[[RuntimeError], object]) -> None:
        """`on_failure` hears, in another thread, of a send that fails after it has returned."""
        self._group, self._on_failure = group, on_failure
        self._sending = Lock()
        self._unfinished: SimpleQueue = SimpleQueue()
        Thread(target=self._finish_sends, daemon=True).start()

    def send(self, rank: int, value: Any, user_types: bool = False) -> None:
        """Send without waiting. Large tensors go from their own memory, so must not be changed."""
        message, large = wire.encode(value, _is_large, user_types)
        whole = _as_tensor(_padded(message, _FRAME))
        parts = [whole] if len(message) <= _FRAME else [whole[:_FRAME], whole[_FRAME:]]
        parts += [wire.as_bytes(tensor.cpu()) for tensor in large]
        with self._sending:
            for part in parts:
                self._unfinished.put(dist.isend(part, group=self._group, group_dst=rank))

    def receive(self, rank: int, user_types: bool = False) -> Any:
        """Wait for the next value that a rank sends. Its tensors are on the CPU."""

        def fill(part: Tensor) -> None:
            dist.recv(part, group=self._group, group_src=rank)

        value, large = wire.decode(_receive_message(fill, _FRAME), user_types=user_types)
        for tensor in large:
            fill(wire.as_bytes(tensor))
        return value

    def close(self) -> None:
        self._unfinished.put(None)

    def _finish_sends(self) -> None:
        """Wait for each send in turn, since gloo keeps its tensor until someone has."""
        try:
            while (work := self._unfinished.get()) is not None:
                work.wait()
        except RuntimeError as error:
            self._on_failure(error)


def broadcast(message: bytearray | None) -> bytearray:
    """Return rank 0's message in every rank of the run. The others pass None."""
    if message is None:
        return _receive_message(lambda part: dist.broadcast(part, src=0), _TEAM_FRAME)
    whole = _as_tensor(_padded(message, _TEAM_FRAME))
    for part in filter(len, (whole[:_TEAM_FRAME], whole[_TEAM_FRAME:])):
        dist.broadcast(part, src=0)
    return message


def all_gather(message: bytearray) -> list[bytearray]:
    """Return the message of every rank of the run, in every rank."""

    def exchange(size: int) -> list[bytearray]:
        messages = [_allocate(size) for _ in range(dist.get_world_size())]
        dist.all_gather(list(map(_as_tensor, messages)), _as_tensor(_padded(message, size))[:size])
        return messages

    frames = exchange(_TEAM_FRAME)
    longest = max(map(wire.message_size, frames))
    return frames if longest <= _TEAM_FRAME else exchange(longest)


def _receive_message(fill: Callable[[Tensor], object], frame_size: int) -> bytearray:
    """Have `fill` receive a frame, and then the rest of the message if there is any."""
    frame = bytearray(frame_size)
    fill(_as_tensor(frame))
    if (size := wire.message_size(frame)) <= frame_size:
        return frame
    message = _allocate(size)
    message[:frame_size] = frame
    fill(_as_tensor(message)[frame_size:])
    return message


def _allocate(size: int) -> bytearray:
    """Make room for a message of the size that another rank has named."""
    try:
        return bytearray(size)
    except (MemoryError, OverflowError):
        raise wire.MalformedMessage(f"it claims {size:,} bytes") from None


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes > _LARGE


def _padded(message: bytearray, size: int) -> bytearray:
    """Return the message with zeros after it, if it is shorter than `size`."""
    return message if len(message) >= size else message.ljust(size, b"\0")


def _as_tensor(message: bytearray) -> Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)
