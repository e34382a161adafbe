"""Ends every rank when one has failed or frozen, and has the first cause shown once.

A rank that waits for another cannot be woken, and cannot tell slow from frozen. So collectives
have no timeout, and a thread in each rank reads what the others report through the store.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from enum import StrEnum

import torch.distributed as dist

from pipetrain.backends.failures import frozen

log = logging.getLogger(__name__)

GRACE = 3.0
"""Seconds that a rank gets to end by itself once the run has failed."""


class Activity(StrEnum):
    ALONE = "alone"
    """In the caller's own code."""
    WAITING = "waiting"
    COMPUTING = "computing"
    DECIDING = "deciding"
    """The leader, in work that may take any time."""


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.activity = Activity.ALONE
        self._store = store.clone()  # type: ignore[attr-defined]
        self._rank, self.timeout = rank, timeout
        self._keys = [f"pulse/{other}" for other in range(size)]
        self._progress = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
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
        try:
            cause = self._wait_for_trouble()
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

    def _wait_for_trouble(self) -> str:
        # Counted in ticks, so that time for which the whole job was suspended is left out.
        tick = min(1.0, self.timeout / 4)
        silent, stalled, beat = [0.0] * len(self._keys), 0.0, 0
        before = [["", "", ""]] * len(self._keys)
        while not self._stopped.wait(tick) and not self._store.check(["failure"]):
            self._report(beat := beat + 1)
            now = [pulse.decode().split() for pulse in self._store.multi_get(self._keys)]
            pairs = list(zip(before, now, strict=True))
            silent = [s + tick if a == b else 0.0 for s, (a, b) in zip(silent, pairs, strict=True)]
            activities = [activity for _, _, activity in now]
            expected = Activity.DECIDING not in activities and set(activities) != {Activity.ALONE}
            moved = any(a[1] != b[1] for a, b in pairs)
            stalled = stalled + tick if expected and not moved else 0.0
            before = now
            if max(*silent, stalled) >= self.timeout:
                gone = [rank for rank, s in enumerate(silent) if s >= self.timeout / 2]
                busy = [rank for rank, a in enumerate(activities) if a != Activity.WAITING]
                return frozen_ranks(gone or busy, self.timeout)
        return ""

    def _report(self, beat: int) -> None:
        self._store.set(self._keys[self._rank], f"{beat} {self._progress} {self.activity}")


def frozen_ranks(ranks: Sequence[int], timeout: float) -> str:
    return frozen(", ".join(f"rank {rank}" for rank in ranks) or "the ranks", timeout)
