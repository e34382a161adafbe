"""Hands any value to another rank of the same replica, over gloo and through host memory."""

import pickle
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.runtime.link import Aborted, Link, Mailbox
from pipetrain.runtime.values import map_tensors

_FRAME = 1 << 14  # Bytes. Each transfer costs a handshake, so most messages should need only one.


class RankLink(Link):
    """Sends pickled values to the other ranks of a gloo group."""

    def __init__(self, group: Any, device: str) -> None:
        self._group, self._device = group, device
        self._lane, self._lanes = group.rank(), group.size()
        self.mailbox = Mailbox()
        self._sending = Lock()
        self._unfinished: SimpleQueue = SimpleQueue()
        self._lost: RuntimeError | None = None
        Thread(target=self._finish_sends, daemon=True).start()

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        """Send a keyed value to a lane's mailbox. That lane must be in `listen`."""
        if lane == self._lane:
            self.mailbox.put(key, value)
        else:
            self.send(lane, (key, value))

    def unpack(self, message: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), message)

    @contextmanager
    def listen(self) -> Iterator[None]:
        """Fill the mailbox from a thread for each peer. All lanes enter this block together."""
        peers = [lane for lane in range(self._lanes) if lane != self._lane]
        threads = [Thread(target=self._receive_all, args=(peer,), daemon=True) for peer in peers]
        for thread in threads:
            thread.start()
        try:
            yield
        except Aborted as error:
            raise self._lost or error from None
        for peer in peers:
            self.send(peer, None)
        for thread in threads:
            thread.join()
        if self._lost:
            raise self._lost

    def send(self, lane: int, value: Any) -> None:
        """Send a value without waiting.

        A receiver must know sizes ahead, so a frame of fixed size, which starts with the length,
        goes first.
        """
        content = pickle.dumps(map_tensors(_RawTensor, value), protocol=5)
        padding = bytes(max(0, _FRAME - 8 - len(content)))
        message = bytearray().join([len(content).to_bytes(8, "little"), content, padding])
        whole = torch.frombuffer(message, dtype=torch.uint8)
        with self._sending:
            for part in filter(len, (whole[:_FRAME], whole[_FRAME:])):
                self._unfinished.put(dist.isend(part, group=self._group, group_dst=lane))

    def receive(self, lane: int) -> Any:
        """Wait for the next value that a lane sends."""

        def fill(part: memoryview) -> None:
            dist.recv(torch.frombuffer(part, dtype=torch.uint8), group=self._group, group_src=lane)

        message = bytearray(_FRAME)
        fill(memoryview(message))
        if (rest := 8 + int.from_bytes(message[:8], "little") - _FRAME) > 0:
            message = message + bytes(rest)
            fill(memoryview(message)[_FRAME:])
        return pickle.loads(memoryview(message)[8:])

    def close(self) -> None:
        self._unfinished.put(None)

    def _receive_all(self, peer: int) -> None:
        """Move a peer's messages to the mailbox until it sends None."""
        try:
            while message := self.receive(peer):
                self.mailbox.put(*message)
        except Aborted:
            return
        except RuntimeError as error:
            self._on_lost_connection(error)

    def _finish_sends(self) -> None:
        """Wait for each send in turn, since gloo keeps its tensor until someone has."""
        try:
            while (work := self._unfinished.get()) is not None:
                work.wait()
        except RuntimeError as error:
            self._on_lost_connection(error)

    def _on_lost_connection(self, error: RuntimeError) -> None:
        """Remember the first lost connection, and wake whoever waits on the mailbox."""
        self._lost = self._lost or error
        self.mailbox.abort()


class _RawTensor:
    """Pickles a tensor as raw bytes. torch's pickling is slow, and takes a view's whole storage."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor
        content = pickle.PickleBuffer(tensor.view(-1).view(torch.uint8).numpy().data)
        return _rebuild_tensor, (content, tuple(tensor.shape), tensor.dtype)


def _rebuild_tensor(content: bytearray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return (
        torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    ).view(shape)
