"""Tells frozen from slow, for every backend. A backend only collects the pulses."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from pipetrain.errors import RunError
from pipetrain.runtime.lane import Lane


class Activity(StrEnum):
    IDLE = "idle"
    """Nobody is waiting for it, unless another pulse shows so."""
    WAITING = "waiting"
    COMPUTING = "computing"
    DECIDING = "deciding"
    """The leader, in work that may take any time."""


class Pulse(NamedTuple):
    """Of a lane or a process."""

    activity: Activity
    progress: int = 0
    """It changes whenever some work is done."""
    alive: bool = True
    """False if it has not been heard from since the last tick."""

    @staticmethod
    def of(lane: Lane) -> "Pulse":
        waits = lane.link.mailbox.waiters and not lane.under_way
        return Pulse(Activity.WAITING if waits else Activity.COMPUTING, lane.passes_done)


class Watchdog:
    """Time is counted in ticks, so that any for which the whole job was suspended is left out."""

    def __init__(self, timeout: float, tick: float | None = None, grace: float = 0.0) -> None:
        """With `grace`, another watchdog of the same timeout gets to speak first."""
        self.timeout, self._grace = timeout, grace
        self.tick = tick or min(1.0, timeout / 8)
        self._progress: dict[str, int] = {}
        self._silent: dict[str, float] = {}
        self._stalled = 0.0

    def check(self, pulses: Mapping[str, Pulse]) -> None:
        """Call it at each tick. It raises when one is silent, or all stand still, for too long."""
        self._silent = {
            who: 0.0 if pulse.alive else self._silent.get(who, 0.0) + self.tick
            for who, pulse in pulses.items()
        }
        activities = {pulse.activity for pulse in pulses.values()}
        expected = Activity.DECIDING not in activities and activities != {Activity.IDLE}
        before, self._progress = self._progress, {who: p.progress for who, p in pulses.items()}
        self._stalled = self._stalled + self.tick if expected and self._progress == before else 0.0
        if max([self._stalled, *self._silent.values()]) < self.timeout + self._grace:
            return
        silent = [who for who, seconds in self._silent.items() if seconds >= self.timeout / 2]
        busy = [who for who, pulse in pulses.items() if pulse.activity is not Activity.WAITING]
        raise RunError(
            f"{', '.join(silent or busy) or 'the pipeline'} made no progress for "
            f"{self.timeout:g} seconds. If one chunk really takes that long, raise "
            "--pipeline-timeout."
        )
