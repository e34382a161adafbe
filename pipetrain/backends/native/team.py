"""The ranks of one run: what they agree on, and how they end together."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from pipetrain.backends.failures import describe_nccl_error, is_communication_error, is_nccl_error
from pipetrain.backends.native import channel, wire
from pipetrain.backends.native.launcher import end_with_launcher
from pipetrain.backends.native.monitor import GRACE, Monitor
from pipetrain.backends.native.rendezvous import meet_ranks
from pipetrain.backends.native.self_test import check_hooks
from pipetrain.backends.watchdog import Activity
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.cores import set_thread_count, usable_cores

T = TypeVar("T")

NEVER = timedelta(days=20)
"""The timeout of every process group, since the watchdog decides what is frozen."""


class LostRank(RunError):
    """Talking to another rank failed, most likely because of something that happened there."""


class NcclError(RunError):
    """NCCL has failed in this rank, and has said why."""


class RankTeam:
    """The team of native ranks, which agree through collectives over gloo."""

    def __init__(self, rank: int, size: int, monitor: Monitor) -> None:
        self.rank, self.size, self.monitor = rank, size, monitor
        self.is_leader = rank == 0
        self.cores = usable_cores()
        """The usable cores, before they are divided among the host's ranks."""
        self.failed = False
        self.leaders_error: BaseException | None = None

    def run_on_leader(self, function: Callable[[], T]) -> T:
        """Run `function` in the leader, and give every rank its result or its error."""
        if self.monitor.activity is Activity.LEADER_WORK:
            return function()
        if not self.is_leader:
            result, self.leaders_error = wire.decode(self._broadcast(None))[0]
            if self.leaders_error:
                raise self.leaders_error
            return result
        try:
            with self._leader_work():
                result = function()
                message = wire.encode((result, None)).message
        except Exception as error:
            self._broadcast(wire.encode((None, error)).message)
            raise
        self._broadcast(message)
        return result

    def highest(self, value: int) -> int:
        """Return the largest value that any rank passed."""
        values = torch.tensor([value])
        with self.communicate():
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in every rank."""
        with self.communicate():
            messages = channel.all_gather(wire.encode(value).message)
        return [wire.decode(message)[0] for message in messages]

    @contextlib.contextmanager
    def _leader_work(self) -> Iterator[None]:
        """Let the leader take any time in the `with` block, on the cores of the waiting ranks."""
        before = torch.get_num_threads()
        set_thread_count(self.cores)
        try:
            with self.monitor.report_activity(Activity.LEADER_WORK):
                yield
        finally:
            set_thread_count(before)

    @contextlib.contextmanager
    def communicate(self) -> Iterator[None]:
        """Report this rank as waiting for others, and word the errors of gloo and NCCL."""
        try:
            with self.monitor.report_activity(Activity.WAITING):
                yield
        except RuntimeError as error:
            if is_nccl_error(error):
                is_remote = "ncclRemoteError" in str(error)
                message = describe_nccl_error(f"rank {self.rank}", error)
                raise (LostRank if is_remote else NcclError)(message) from error
            if is_communication_error(error):
                reason = str(error).partition("\n")[0].rpartition("] [")[2]
                raise LostRank(f"rank {self.rank} lost another rank: {reason}") from error
            raise

    def _broadcast(self, message: bytearray | None) -> bytearray:
        """Return the leader's message, in every rank."""
        with self.communicate():
            return channel.broadcast(message)


@contextlib.contextmanager
def join(timeout: float) -> Iterator[RankTeam]:
    """Meet the other ranks, and yield the team.

    An error leaves the `with` block in the rank that failed first; the others exit in silence.
    """
    if not dist.is_available() or not dist.is_gloo_available():
        raise UserError(
            "the native backend needs torch.distributed with gloo, which this build of torch "
            "lacks. Install another, or use --pipeline-backend streams."
        )
    end_with_launcher()
    rendezvous = meet_ranks(timeout)
    monitor = Monitor(rendezvous.store, rendezvous.rank, rendezvous.size, timeout)
    team = RankTeam(rendezvous.rank, rendezvous.size, monitor)
    hook = sys.excepthook
    try:
        with team.communicate():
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
        set_thread_count(team.cores)
        if dist.is_initialized() and not team.failed:
            dist.destroy_process_group()


def _fail(team: RankTeam, error: BaseException) -> None:
    """Claim a failure for this rank, or exit in silence if another rank has been first."""
    team.failed = True
    if isinstance(error, UserError):
        status = 2
    elif isinstance(error, Exception):
        status = 1
    else:
        status = 130  # Ctrl-C.
    first, status = team.monitor.claim_failure(status, after=_delay(team, error))
    # Process groups with unfinished work would hang or abort an orderly exit.
    atexit.register(_exit, status)
    if not first:
        raise SystemExit(status) from None


def _delay(team: RankTeam, error: BaseException) -> float:
    """Return the seconds that other ranks get to speak first, where they may know better."""
    shared = error is team.leaders_error or (isinstance(error, UserError) and not team.is_leader)
    if shared or isinstance(error, LostRank):
        return GRACE / 2
    # NCCL often fails in all ranks at once, and the leader has the run's log.
    return GRACE / 4 if isinstance(error, NcclError) and not team.is_leader else 0.0


def _exit(status: int) -> None:
    """Flush the output, and end the process without running destructors."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
