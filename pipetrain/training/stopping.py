"""The one way to stop early: a signal or a failure is noted, and acted on where the run can be
saved.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from pipetrain.errors import RunError, UserError
from pipetrain.runtime.team import Team
from pipetrain.system.signals import STOP_SIGNALS

_ECHO = 1.0  # Seconds within which a second Ctrl-C is the same one, passed on by a launcher.
_FAILED = 1000  # Above every signal.


class Failed(Exception):
    """Every process raises it at the same point."""


class Stopped(Exception):
    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


class StopRequest:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._signal = 0
        self._since = 0.0
        self._failure: Exception | None = None

    def __enter__(self) -> "StopRequest":
        # Under nohup, a closed terminal is no reason to stop.
        wanted = [
            s for s in STOP_SIGNALS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN
        ]
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self, wish: bool = False) -> bool:
        """Called by every process at once; all stop if any was asked to.

        Returns whether any has the `wish`, which thus costs no message of its own.
        """
        number = self._team.highest(_FAILED if self._failure else self._signal or int(wish) - 1)
        if number == _FAILED:
            raise Failed
        if number > 0:
            raise Stopped(number)
        return number == 0

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        """For the leader's own work. An error waits for the next check, where all can save."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        """Called by every process at once."""

        def fail() -> None:
            if isinstance(self._failure, UserError):  # Its status says that nothing has changed.
                raise RunError(str(self._failure)) from None
            if self._failure:
                raise self._failure

        self._team.decide(fail)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO:
            raise KeyboardInterrupt
