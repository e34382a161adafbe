"""How lanes hand values to each other."""

import threading
from collections.abc import Hashable
from typing import Any, Protocol


class Aborted(Exception):
    """Another lane failed; its error is the one to report."""


class Link(Protocol):
    """One lane's end. Messages have keys, so they may arrive in any order."""

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        """Send without waiting. The sender must not change the value's tensors afterwards."""

    def take(self, key: Hashable) -> Any:
        """Wait for the value; it is on this lane's device and ready for its work."""


class Mailbox:
    def __init__(self) -> None:
        self._messages: dict[Hashable, Any] = {}
        self._changed = threading.Condition()
        self._aborted = False

    def put(self, key: Hashable, message: Any) -> None:
        with self._changed:
            if self._aborted:
                raise Aborted
            self._messages[key] = message
            self._changed.notify()

    def take(self, key: Hashable) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or key in self._messages)
            if self._aborted:
                raise Aborted
            return self._messages.pop(key)

    def abort(self) -> None:
        """Wake the waiter and refuse all further traffic."""
        with self._changed:
            self._aborted = True
            self._messages.clear()
            self._changed.notify_all()

    def reopen(self) -> None:
        with self._changed:
            self._aborted = False
