"""The ranks of one run: what they agree on, and how they end together."""

import atexit
import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipetrain.backends.failures import is_lost_connection, portable
from pipetrain.backends.native.launcher import end_with_launcher
from pipetrain.backends.native.monitor import GRACE, Monitor
from pipetrain.backends.native.rehearsal import check_hooks
from pipetrain.backends.native.rendezvous import meet
from pipetrain.backends.watchdog import Activity
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.cores import usable_cores, use_threads

T = TypeVar("T")

NEVER = timedelta(days=20)
"""The timeout of every process group, since the watchdog decides what is frozen."""


class LostRank(RunError):
    """Talking to another rank failed, most likely because of something that happened there."""


class RankTeam:
    def __init__(self, rank: int, size: int, monitor: Monitor) -> None:
        self.rank, self.size, self.monitor = rank, size, monitor
        self.is_leader = rank == 0
        self.cores = usable_cores()
        """Before they are divided among the host's ranks."""
        self.failed = False
        self.leaders_error: BaseException | None = None

    def decide(self, function: Callable[[], T]) -> T:
        if self.monitor.activity is Activity.DECIDING:
            return function()
        if not self.is_leader:
            result, self.leaders_error = pickle.loads(self._broadcast(b""))
            if self.leaders_error:
                raise self.leaders_error
            return result
        try:
            with self.deciding():
                result = function()
                message = pickle.dumps((result, None))
        except Exception as error:
            self._broadcast(pickle.dumps((None, portable(error))))
            raise
        self._broadcast(message)
        return result

    def highest(self, value: int) -> int:
        values = torch.tensor([value])
        with self.talking():
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in every rank."""
        values: list[Any] = [None] * self.size
        with self.talking():
            dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """Work of any length in the leader, on the cores that the waiting ranks leave idle."""
        own = torch.get_num_threads()
        use_threads(self.cores)
        try:
            with self.monitor.doing(Activity.DECIDING):
                yield
        finally:
            use_threads(own)

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            with self.monitor.doing(Activity.WAITING):
                yield
        except RuntimeError as error:
            if is_lost_connection(error):
                reason = str(error).partition("\n")[0].rpartition("] [")[2]
                raise LostRank(f"rank {self.rank} lost another rank: {reason}") from error
            raise

    def _broadcast(self, message: bytes) -> bytes:
        box = [message]
        with self.talking():
            dist.broadcast_object_list(box, src=0)
        return box[0]


@contextlib.contextmanager
def join(timeout: float) -> Iterator[RankTeam]:
    """An error leaves this block in the rank that failed first; the others exit in silence."""
    if not dist.is_available() or not dist.is_gloo_available():
        raise UserError(
            "the native backend needs torch.distributed with gloo, which this build of torch "
            "lacks. Install another, or use --pipeline-backend streams."
        )
    end_with_launcher()
    rendezvous = meet(timeout)
    monitor = Monitor(rendezvous.store, rendezvous.rank, rendezvous.size, timeout)
    team = RankTeam(rendezvous.rank, rendezvous.size, monitor)
    hook = sys.excepthook
    try:
        with team.talking():
            dist.init_process_group(
                "gloo", store=rendezvous.store, rank=team.rank, world_size=team.size, timeout=NEVER
            )
        sys.excepthook = hook  # torch's would put the rank before each line.
        check_hooks()
        yield team
        team.highest(0)  # A rank that left early would look dead to the others.
    except BaseException as error:
        if team.size > 1:
            _fail(team, error)
        raise
    finally:
        monitor.stop()
        use_threads(team.cores)
        if dist.is_initialized() and not team.failed:
            dist.destroy_process_group()


def _fail(team: RankTeam, error: BaseException) -> None:
    team.failed = True
    status = 2 if isinstance(error, UserError) else 1 if isinstance(error, Exception) else 130
    # Whoever knows the cause better gets time to speak first.
    shared = error is team.leaders_error or (isinstance(error, UserError) and not team.is_leader)
    second_hand = shared or isinstance(error, LostRank)
    first, status = team.monitor.claim(status, after=GRACE / 2 if second_hand else 0.0)
    # Process groups with unfinished work would hang or abort an orderly exit.
    atexit.register(_exit, status)
    if not first:
        raise SystemExit(status) from None


def _exit(status: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
