"""Ends every rank when one has failed or frozen, and has the first cause shown once.

A rank that waits for another cannot be woken, and cannot tell slow from frozen. So collectives
have no timeout, and a thread in each rank reads what the others report through the store.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from pipetrain.backends.watchdog import Activity, Pulse, Watchdog
from pipetrain.errors import RunError
from pipetrain.runtime.lane import Lane

log = logging.getLogger(__name__)

GRACE = 3.0
"""Seconds that a rank gets to end by itself once the run has failed."""


class Monitor:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.activity = Activity.IDLE
        self.lane: Lane | None = None
        self._store = store.clone()  # type: ignore[attr-defined]
        self._rank, self.watchdog = rank, Watchdog(timeout)
        self._keys = [f"pulse/{other}" for other in range(size)]
        self._progress = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._report(0)
        self._store.wait(self._keys)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(GRACE)

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Each change of activity counts as progress."""
        before, self.activity = self.activity, activity
        self._progress += 1
        try:
            yield
        finally:
            self.activity = before
            self._progress += 1

    def claim(self, status: int, after: float = 0.0) -> tuple[bool, int]:
        """Whether this rank is the first to fail and so shows its cause, and the run's status."""
        mine = f"{self._rank} {threading.get_ident()} {status}"
        deadline = time.monotonic() + after
        try:
            while time.monotonic() < deadline and not self._store.check(["failure"]):
                time.sleep(0.05)
            first = self._store.compare_set("failure", "", mine).decode()
        except RuntimeError:  # The store has gone with its host, and nobody else can say so.
            return True, status
        return first == mine, int(first.split()[-1])

    def _watch(self) -> None:
        cause = ""
        try:
            self._wait_for_trouble()
        except RunError as frozen:
            cause = str(frozen)
        except RuntimeError:
            cause = f"rank {self._rank} lost the store on the first host, which must have ended."
            self._stopped.wait(GRACE)
        if self._stopped.is_set():
            return
        first, status = self.claim(1)
        if first:
            log.error(cause)
        elif self._stopped.wait(GRACE):
            return
        os._exit(status)

    def _wait_for_trouble(self) -> None:
        before, beat = [b""] * len(self._keys), 0
        while not self._stopped.wait(self.watchdog.tick) and not self._store.check(["failure"]):
            self._report(beat := beat + 1)
            now, pulses = self._store.multi_get(self._keys), {}
            for rank, report in enumerate(now):
                _, progress, activity = report.decode().split()
                alive = report != before[rank]
                pulses[f"rank {rank}"] = Pulse(Activity(activity), int(progress), alive)
            self.watchdog.check(pulses)
            before = now

    def _report(self, beat: int) -> None:
        progress, activity = self._progress, self.activity
        if lane := self.lane:
            progress += lane.passes_done
            activity = Activity.COMPUTING if lane.under_way else activity
        self._store.set(self._keys[self._rank], f"{beat} {progress} {activity}")
