"""The signals that ask a command to stop, and holding them off."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def unwinding() -> AbstractContextManager[None]:
    """Meanwhile a signal that would kill raises SystemExit, so that clean-ups run."""
    return _handling(_leave)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few quick steps that belong together: a signal waits until they are done."""
    arrived: list[int] = []
    try:
        with _handling(lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived[:1]:
            signal.raise_signal(number)


def _leave(number: int, _: object) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _handling(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Signals that are ignored, or that training takes as a request to stop, stay as they are."""
    fatal = signal.SIG_DFL, signal.default_int_handler, _leave
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) in fatal}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
