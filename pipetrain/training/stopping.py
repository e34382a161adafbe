"""Stopping early: a signal or a failure is noted, and acted on where the run can be saved."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from pipetrain.errors import RunError, UserError
from pipetrain.runtime.team import Team
from pipetrain.system.signals import STOP_SIGNALS

_ECHO_SECONDS = 1.0  # A second Ctrl-C this soon is the first one, passed on by a launcher.
# What a process reports in `check`, unless it is a signal's number. The highest wins.
_NOTHING, _FLAGGED, _FAILED = -1, 0, 1000


class StoppedByFailure(Exception):
    """Raised by every process at the same point, after one of them has deferred a failure."""


class StoppedBySignal(Exception):
    """Raised by every process at the same point, after one of them has got a stop signal."""

    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


class StopRequest:
    """A context in which stop signals and deferred failures wait for the next `check`."""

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
        self._previous = {number: signal.signal(number, self._on_signal) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self, flag: bool = False) -> bool:
        """Raise in every process if any has a signal or a failure. All must call this together.

        Return whether any process passed a true `flag`, which thus costs no message of its own.
        """
        local = self._signal or (_FLAGGED if flag else _NOTHING)
        code = self._team.highest(_FAILED if self._failure else local)
        if code == _FAILED:
            raise StoppedByFailure
        if code > _FLAGGED:
            raise StoppedBySignal(code)
        return code == _FLAGGED

    def is_requested(self) -> bool:
        """Return whether this process has had a signal, which its next `check` will act on."""
        return bool(self._signal)

    @contextmanager
    def defer_failure(self) -> Iterator[None]:
        """Hold back an error of the leader's work until the next `check`, where all can save."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        """Raise the leader's deferred error, if there is one. All must call this together."""

        def fail() -> None:
            if isinstance(self._failure, UserError):  # Status 2 would say that nothing changed.
                raise RunError(str(self._failure)) from None
            if self._failure:
                raise self._failure

        self._team.run_on_leader(fail)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Note the first signal, and stop at once on a second Ctrl-C."""
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
