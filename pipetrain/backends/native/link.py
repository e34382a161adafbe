"""Hands a value to another rank of the same replica, over gloo and through host memory."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

from pipetrain.backends.native.channel import Channel
from pipetrain.runtime.link import Aborted, Link, Mailbox
from pipetrain.runtime.values import map_tensors


class RankLink(Link):
    """Sends the values of blocks to the other ranks of a gloo group, whose ranks are lanes."""

    def __init__(self, group: Any, device: str) -> None:
        self._device, self._lane = device, group.rank()
        self._peers = [lane for lane in range(group.size()) if lane != self._lane]
        self.mailbox = Mailbox()
        self.channel = Channel(group, self._on_failure)
        """Others may use it outside `listen`."""
        self._failure: Exception | None = None

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        """Send a keyed value to a lane's mailbox. That lane must be in `listen`."""
        if lane == self._lane:
            self.mailbox.put(key, value)
        else:
            self._send(lane, key, value)

    def unpack(self, message: Any) -> Any:
        if self._device == "cpu":
            return message
        return map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True), message)

    @contextmanager
    def listen(self) -> Iterator[None]:
        """Fill the mailbox from a thread for each peer. All lanes enter this block together."""
        threads = [Thread(target=self._listen_to, args=(p,), daemon=True) for p in self._peers]
        for thread in threads:
            thread.start()
        try:
            yield
        except Aborted as error:
            raise self._failure or error from None
        self._end_listening(threads)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.channel.close()

    def _send(self, lane: int, key: Hashable, value: Any) -> None:
        self.channel.send(lane, (key, value), user_types=True)

    def _deliver(self, message: Any) -> None:
        """Act on a peer's message, in the thread that listens to that peer."""
        self.mailbox.put(*message)

    def _end_listening(self, threads: list[Thread]) -> None:
        """Tell the peers that this lane has sent all, and wait until they have too."""
        for peer in self._peers:
            self.channel.send(peer, None)
        for thread in threads:
            thread.join()

    def _listen_to(self, peer: int) -> None:
        """Deliver a peer's messages until it sends None."""
        try:
            while (message := self.channel.receive(peer, user_types=True)) is not None:
                self._deliver(message)
        except Aborted:
            return
        except Exception as error:
            self._on_failure(error)

    def _on_failure(self, error: Exception) -> None:
        """Remember another thread's first error, and wake whoever waits on the mailbox."""
        self._failure = self._failure or error
        self.mailbox.abort()
