"""Tells frozen from slow, for every backend. A backend only collects the heartbeats."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from pipetrain.errors import RunError
from pipetrain.runtime.lane import Lane


class Activity(StrEnum):
    """What a lane or a process is doing."""

    IDLE = "idle"
    """Between calls, which is a stall only while others wait."""
    WAITING = "waiting"
    COMPUTING = "computing"
    LEADER_WORK = "leader_work"
    """The leader is in work that may take any time, such as saving."""


class Heartbeat(NamedTuple):
    """The state of a lane or a process at one tick."""

    activity: Activity
    progress: int = 0
    """A counter that changes whenever some work is done."""
    alive: bool = True
    """False if the process has not been heard from since the last tick."""

    @staticmethod
    def of(lane: Lane) -> "Heartbeat":
        """Read the state of a lane that is in a call."""
        waits = lane.link.mailbox.waiters and not lane.active_stages
        return Heartbeat(Activity.WAITING if waits else Activity.COMPUTING, lane.passes_done)


class Watchdog:
    """Detects a freeze. It counts ticks, so time for which the job was suspended is left out."""

    def __init__(self, timeout: float, tick: float | None = None, grace: float = 0.0) -> None:
        """`grace` adds seconds, so that another watchdog of the same timeout speaks first."""
        self.timeout, self._grace = timeout, grace
        self.tick = tick or min(1.0, timeout / 8)
        self._progress: dict[str, int] = {}
        self._silent: dict[str, float] = {}
        self._stalled = 0.0

    def check(self, heartbeats: Mapping[str, Heartbeat]) -> None:
        """Count one tick. Raise once a process is silent, or all stand still, for too long."""
        self._silent = {
            who: 0.0 if heartbeat.alive else self._silent.get(who, 0.0) + self.tick
            for who, heartbeat in heartbeats.items()
        }
        activities = {heartbeat.activity for heartbeat in heartbeats.values()}
        expected = Activity.LEADER_WORK not in activities and activities != {Activity.IDLE}
        before, self._progress = self._progress, {who: p.progress for who, p in heartbeats.items()}
        self._stalled = self._stalled + self.tick if expected and self._progress == before else 0.0
        if max([self._stalled, *self._silent.values()]) < self.timeout + self._grace:
            return
        silent = [who for who, seconds in self._silent.items() if seconds >= self.timeout / 2]
        busy = [
            who
            for who, heartbeat in heartbeats.items()
            if heartbeat.activity is not Activity.WAITING
        ]
        raise RunError(
            f"{', '.join(silent or busy) or 'the pipeline'} made no progress for "
            f"{self.timeout:g} seconds. If one chunk really takes that long, raise "
            "--pipeline-timeout."
        )
