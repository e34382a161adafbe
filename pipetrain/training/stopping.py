"""The one way to stop early: a signal is noted, and acted on where the run can be saved."""

import signal
import time
from types import FrameType

from pipetrain.runtime.team import Team

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ECHO = 1.0  # Seconds within which a second Ctrl-C is the same one, passed on by a launcher.


class Stopped(Exception):
    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


class StopRequest:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._signal = 0
        self._since = 0.0

    def __enter__(self) -> "StopRequest":
        # Under nohup, a closed terminal is no reason to stop.
        wanted = [
            s for s in _SIGNALS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN
        ]
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Called by every process at once; all stop if any was asked to."""
        if number := self._team.highest(self._signal):
            raise Stopped(number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO:
            raise KeyboardInterrupt
