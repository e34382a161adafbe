"""A thread for each lane, and what happens when one of them fails or freezes."""

import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from pipetrain.backends.streams.devices import Devices
from pipetrain.backends.streams.link import LaneEnd, StreamLink
from pipetrain.backends.watchdog import Activity, Heartbeat, Watchdog
from pipetrain.errors import RunError
from pipetrain.planning.placement import Place
from pipetrain.runtime.cores import lane_cores, set_up_lane_thread
from pipetrain.runtime.link import Aborted

T = TypeVar("T")

_GRACE = 5.0  # Seconds that lanes get to notice that another has failed.


class LaneThreads:
    """Keeps a thread, a compute stream and a link for each lane."""

    def __init__(
        self, places: Sequence[Place], timeout: float, devices: Devices | None = None
    ) -> None:
        self.devices = devices or Devices()
        self.ends = [LaneEnd(place, self.devices.new_stream(place)) for place in places]
        self.links = [StreamLink(self.devices, self.ends, lane) for lane in range(len(places))]
        self._timeout = timeout
        self._orders: list[SimpleQueue] = [SimpleQueue() for _ in places]
        self._replies: SimpleQueue = SimpleQueue()
        self._busy: set[int] = set()
        cores = lane_cores(places)
        # Daemons, so that a frozen lane cannot keep the process alive.
        self._threads = [
            threading.Thread(
                target=self._serve, args=(lane, cores[lane]), name=str(place), daemon=True
            )
            for lane, place in enumerate(places)
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self,
        work: Callable[[int], T],
        heartbeat: Callable[[int], Heartbeat] = lambda lane: Heartbeat(Activity.COMPUTING),
        lanes: Sequence[int] | None = None,
    ) -> list[T]:
        """Call `work(lane)` in the thread of each lane, and raise the first failure."""
        if self._busy:
            raise RunError("a lane is still stuck in an earlier call")
        for end in self.ends:
            end.mailbox.reopen()
            # The caller's own stream may still be using the weights, as its optimiser does.
            self.devices.wait(end.compute, self.devices.record(self.devices.current(end.place)))
        self._busy = set(lanes or range(len(self.ends)))
        for lane in self._busy:
            self._orders[lane].put(work)
        results: dict[int, T] = {}
        try:
            while self._busy:
                lane, result, error = self._next_reply(heartbeat)
                if error:
                    raise error
                results[lane] = result
        except BaseException:
            self._abort()
            raise
        return [results[lane] for lane in sorted(results)]

    def synchronize_caller(self) -> None:
        """Order the caller's later work, such as its optimiser's, after that of the lanes."""
        for end in self.ends:
            self.devices.wait(self.devices.current(end.place), self.devices.record(end.compute))

    def close(self) -> None:
        """End the threads, without waiting for one that is stuck."""
        for orders in self._orders:
            orders.put(None)
        for lane, thread in enumerate(self._threads):
            if lane not in self._busy and thread is not threading.current_thread():
                thread.join()

    def _serve(self, lane: int, cores: int) -> None:
        """Run a lane's thread: do each piece of work that is ordered, until None comes."""
        set_up_lane_thread(cores)
        while work := self._orders[lane].get():
            self._replies.put((lane, *self._attempt(work, lane)))
            del work  # The closure may hold a batch, or the last reference to the threads' owner.

    def _attempt(self, work: Callable[[int], T], lane: int) -> tuple[Any, BaseException | None]:
        """Run `work` on the lane's stream, and return its result and its error."""
        try:
            with self.devices.use(self.ends[lane].compute):
                return work(lane), None
        except Aborted:
            return None, None
        except BaseException as error:
            return None, error

    def _next_reply(
        self, heartbeat: Callable[[int], Heartbeat]
    ) -> tuple[int, Any, BaseException | None]:
        """Wait under a watchdog for a lane to finish. Return the lane, its result and its error."""
        watchdog = Watchdog(self._timeout)
        while True:
            try:
                reply = self._replies.get(timeout=watchdog.tick)
            except Empty:
                watchdog.check({str(self.ends[n].place): heartbeat(n) for n in sorted(self._busy)})
            else:
                self._busy.remove(reply[0])
                return reply

    def _abort(self) -> None:
        """Wake all waiting lanes, and give the busy ones a few seconds to stop."""
        for end in self.ends:
            end.mailbox.abort()
        deadline = time.monotonic() + min(_GRACE, self._timeout)
        while self._busy and (left := deadline - time.monotonic()) > 0:
            try:
                self._busy.remove(self._replies.get(timeout=left)[0])
            except Empty:
                break
