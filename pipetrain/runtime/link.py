"""How lanes hand values to each other."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from typing import Any


class Aborted(Exception):
    """Another lane failed; its error is the one to report."""


class Mailbox:
    """A lane's incoming messages, by key. Thread-safe."""

    def __init__(self) -> None:
        self._messages: dict[Hashable, Any] = {}
        self._changed = threading.Condition()
        self._aborted = False
        self.waiters = 0

    def put(self, key: Hashable, message: Any) -> None:
        with self._changed:
            if self._aborted:
                raise Aborted
            self._messages[key] = message
            self._changed.notify_all()

    def take_any(self, keys: Collection[Hashable]) -> tuple[Hashable, Any]:
        """Wait for a message with one of the keys. Remove and return the oldest, with its key."""
        with self._changed:
            while not self._aborted:
                for key in self._messages:
                    if key in keys:
                        return key, self._messages.pop(key)
                self.waiters += 1
                self._changed.wait()
                self.waiters -= 1
            raise Aborted

    def abort(self) -> None:
        """Wake every waiter and refuse all further traffic."""
        with self._changed:
            self._aborted = True
            self._messages.clear()
            self._changed.notify_all()

    def reopen(self) -> None:
        """Accept messages again after `abort`."""
        with self._changed:
            self._aborted = False


class Link(ABC):
    """One lane's connection to the others. Messages have keys, so may arrive in any order."""

    mailbox: Mailbox

    @abstractmethod
    def put(self, lane: int, key: Hashable, value: Any) -> None:
        """Send without waiting. The sender must not change the value's tensors afterwards."""

    @abstractmethod
    def unpack(self, message: Any) -> Any:
        """Return a mailbox message's value, on this lane's device and ready for its work."""

    def take_any(self, keys: Collection[Hashable]) -> tuple[Hashable, Any]:
        """Wait for a message with one of the keys, and return its key and value."""
        key, message = self.mailbox.take_any(keys)
        return key, self.unpack(message)

    def take(self, key: Hashable) -> Any:
        """Wait for the message with this key, and return its value."""
        return self.take_any([key])[1]
