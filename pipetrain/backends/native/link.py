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
    def __init__(self, group: Any, device: str) -> None:
        self._group, self._device = group, device
        self._lane, self._lanes = group.rank(), group.size()
        self.mailbox = Mailbox()
        self._sending = Lock()
        self._unfinished: SimpleQueue = SimpleQueue()
        self._lost: RuntimeError | None = None
        Thread(target=self._finish_sends, daemon=True).start()

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        """The lane must be `listening`."""
        if lane == self._lane:
            self.mailbox.put(key, value)
        else:
            self.send(lane, (key, value))

    def unpack(self, message: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), message)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """All lanes enter this together. Meanwhile a thread for each peer fills the mailbox."""
        peers = [lane for lane in range(self._lanes) if lane != self._lane]
        threads = [Thread(target=self._listen, args=(peer,), daemon=True) for peer in peers]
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
        """Without waiting. A receiver must know sizes ahead, so a frame of one size comes first."""
        content = pickle.dumps(map_tensors(_Bytes, value), protocol=5)
        padding = bytes(max(0, _FRAME - 8 - len(content)))
        message = bytearray().join([len(content).to_bytes(8, "little"), content, padding])
        whole = torch.frombuffer(message, dtype=torch.uint8)
        with self._sending:
            for part in filter(len, (whole[:_FRAME], whole[_FRAME:])):
                self._unfinished.put(dist.isend(part, group=self._group, group_dst=lane))

    def receive(self, lane: int) -> Any:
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

    def _listen(self, peer: int) -> None:
        try:
            while message := self.receive(peer):
                self.mailbox.put(*message)
        except Aborted:
            return
        except RuntimeError as error:
            self._lose(error)

    def _finish_sends(self) -> None:
        """gloo keeps a tensor until someone has waited for its send."""
        try:
            while (work := self._unfinished.get()) is not None:
                work.wait()
        except RuntimeError as error:
            self._lose(error)

    def _lose(self, error: RuntimeError) -> None:
        self._lost = self._lost or error
        self.mailbox.abort()


class _Bytes:
    """It is unpickled as its tensor. torch's own pickling is slow, and takes a view's storage."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor
        content = pickle.PickleBuffer(tensor.view(-1).view(torch.uint8).numpy().data)
        return _tensor, (content, tuple(tensor.shape), tensor.dtype)


def _tensor(content: bytearray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return (
        torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    ).view(shape)
