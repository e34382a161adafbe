"""The signals that ask a command to stop, and holding them off."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def exit_on_signal() -> AbstractContextManager[None]:
    """Return a context in which a signal that would kill raises SystemExit, so clean-ups run."""
    return _handle_stop_signals(_raise_exit)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Hold a stop signal back until the block ends, for a few quick steps that belong together."""
    arrived: list[int] = []
    try:
        with _handle_stop_signals(lambda number, _: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


def _raise_exit(number: int, _: object) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _handle_stop_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Install `handler` for the block, for the stop signals that would end the process.

    Signals that are ignored, or that training takes as a request to stop, stay as they are.
    """
    fatal = signal.SIG_DFL, signal.default_int_handler, _raise_exit
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: signal.signal(number, handler)
        for number in numbers
        if signal.getsignal(number) in fatal
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
