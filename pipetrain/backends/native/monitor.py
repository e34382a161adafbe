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

from pipetrain.backends.watchdog import Activity, Heartbeat, Watchdog
from pipetrain.errors import RunError
from pipetrain.runtime.lane import Lane

log = logging.getLogger(__name__)

GRACE = 3.0
"""Seconds that a rank gets to end by itself once the run has failed."""


class Monitor:
    """Publishes this rank's heartbeat in the store, and watches those of the others."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.activity = Activity.IDLE
        self.lane: Lane | None = None
        self._shared_store = store  # In rank 0, this object may keep the store's server alive.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._rank, self.watchdog = rank, Watchdog(timeout)
        self._keys = [f"heartbeat/{other}" for other in range(size)]
        self._progress = 0
        self._first_failure, self._claiming = "", threading.Lock()
        self._stopped = threading.Event()
        self._linger = threading.Thread(target=self._wait_until_all_know, daemon=False)
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._report(0)
        self._store.wait(self._keys)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(GRACE)

    @contextlib.contextmanager
    def report_activity(self, activity: Activity) -> Iterator[None]:
        """Report this activity during the `with` block. Entering and leaving count as progress."""
        before, self.activity = self.activity, activity
        self._progress += 1
        try:
            yield
        finally:
            self.activity = before
            self._progress += 1

    def claim_failure(self, status: int, after: float = 0.0) -> tuple[bool, int]:
        """Return whether this rank is the first to fail, and so shows its cause, and the status.

        It first gives other ranks `after` seconds to claim the failure.
        """
        entry = f"{self._rank} {threading.get_ident()} {status}"
        deadline = time.monotonic() + after
        try:
            while not (first := self._read_failure(entry if time.monotonic() >= deadline else "")):
                time.sleep(0.05)
        except RuntimeError:  # The store has gone with its host, and nobody else can say so.
            return True, status
        return first == entry, int(first.split()[-1])

    def _read_failure(self, claim: str) -> str:
        """Return the run's first failure, or `claim` if there is none yet, which then becomes it.

        The store is asked no more once it has answered, since it may then end.
        """
        with self._claiming:
            if not self._first_failure and (claim or self._store.check(["failure"])):
                self._first_failure = self._store.compare_set("failure", "", claim).decode()
                self._store.add("informed", 1)
                if self._rank == 0 and not isinstance(self._store, dist.FileStore):
                    self._linger.start()
            return self._first_failure

    def _wait_until_all_know(self) -> None:
        """Keep this process, which may serve the store, until all ranks have read the failure."""
        deadline = time.monotonic() + GRACE
        with contextlib.suppress(RuntimeError):
            while self._store.add("informed", 0) < len(self._keys) and time.monotonic() < deadline:
                time.sleep(0.05)

    def _watch(self) -> None:
        """Run the monitor's thread: on any trouble, show the cause once and end this process."""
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
        first, status = self.claim_failure(1)
        if first:
            log.error(cause)
        elif self._stopped.wait(GRACE):
            return
        if self._linger.is_alive():
            self._linger.join()
        os._exit(status)

    def _wait_for_trouble(self) -> None:
        """Exchange heartbeats until stopped or a rank fails. Raise RunError if one freezes."""
        before, beat = [b""] * len(self._keys), 0
        while not self._stopped.wait(self.watchdog.tick) and not self._store.check(["failure"]):
            self._report(beat := beat + 1)
            now, heartbeats = self._store.multi_get(self._keys), {}
            for rank, report in enumerate(now):
                _, progress, activity = report.decode().split()
                alive = report != before[rank]
                heartbeats[f"rank {rank}"] = Heartbeat(Activity(activity), int(progress), alive)
            self.watchdog.check(heartbeats)
            before = now

    def _report(self, beat: int) -> None:
        """Write this rank's heartbeat to the store."""
        progress, activity = self._progress, self.activity
        if lane := self.lane:
            progress += lane.passes_done
            activity = Activity.COMPUTING if lane.active_stages else activity
        self._store.set(self._keys[self._rank], f"{beat} {progress} {activity}")
