"""The driver's worker processes, and what happens when one of them fails, dies or freezes."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from torch.distributed import rpc

from pipetrain.backends.failures import describe_kill
from pipetrain.backends.rpc import server
from pipetrain.backends.rpc.network import DRIVER, NO_TIMEOUT, RpcGroup, leave_group, stop_listening
from pipetrain.backends.watchdog import Activity, Heartbeat, Watchdog
from pipetrain.errors import RunError
from pipetrain.planning.placement import Place
from pipetrain.system.signals import STOP_SIGNALS

START_TIMEOUT = 120.0
"""Seconds for importing torch and building blocks, where the job's own timeout is shorter."""

_COMMAND = [sys.executable, "-P", "-c", f"from {server.__name__} import main; main()"]
_joined: set[int] = set()


class WorkerProcesses:
    """Starts and calls the workers. Any failure ends them all, as lanes may be in mid-step."""

    def __init__(self, places: Sequence[Place], timeout: float) -> None:
        self._places = places
        owners = [place.worker or place for place in places]
        distinct = list(dict.fromkeys(owners))
        self.ranks = [DRIVER + 1 + distinct.index(owner) for owner in owners]
        """The RPC rank of each lane's process."""
        self._processes: dict[int, subprocess.Popen] = {}
        with ExitStack() as stack, tempfile.TemporaryDirectory(prefix="pipetrain-rpc-") as folder:
            group = RpcGroup.at(Path(folder), len(places))
            group.join(DRIVER)
            stack.callback(leave_group, self._end_workers)
            _joined.clear()
            for rank in sorted(set(self.ranks)):
                self._spawn(group, rank)
            self._await_workers(max(timeout, START_TIMEOUT))
            self._cleanup = stack.pop_all()
        self._close_group(max(timeout, START_TIMEOUT))

    def run(self, function: Callable, args: Mapping[int, tuple], timeout: float) -> list[Any]:
        """Call `function(lane, *args[lane])` in the process of each of these lanes at once."""
        if not self._processes:
            raise RunError("the workers have already ended")
        try:
            return self._run(function, args, timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    def _spawn(self, group: RpcGroup, rank: int) -> None:
        """Start a worker process, and tell it through its standard input which group to join."""
        environment = {
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # The driver reports a lost connection, once.
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        # A terminal or Slurm signals every process, but the driver needs its workers to finish
        # the update and save. They inherit this mask, so it holds from their first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process = subprocess.Popen(_COMMAND, 0, stdin=subprocess.PIPE, env=environment)
            self._processes[rank] = process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert process.stdin
        with suppress(BrokenPipeError):  # A death shows in the exit status.
            process.stdin.write(pickle.dumps((group, rank, _announce)))

    def _await_workers(self, timeout: float) -> None:
        """Wait until every worker has joined the group."""
        for _ in range(round(timeout / 0.02)):
            self._check_alive()
            if not (late := self._processes.keys() - _joined):
                return
            time.sleep(0.02)
        raise RunError(
            f"{self._describe_worker(min(late))} did not start within {timeout:g} seconds."
        )

    def _close_group(self, timeout: float) -> None:
        """Connect every process to every other, and then have them all stop listening."""
        ranks = [DRIVER, *self._processes]
        a_lane_each = [self.ranks.index(rank) for rank in self._processes]
        self.run(server.connect, dict.fromkeys(a_lane_each, (ranks,)), timeout)
        self.run(server.close_group, dict.fromkeys(a_lane_each, ()), timeout)
        try:
            stop_listening()
        except BaseException:
            self.close()
            raise

    def _run(self, function: Callable, args: Mapping[int, tuple], timeout: float) -> list[Any]:
        """Send the calls, and collect their results under a watchdog."""
        replies: SimpleQueue = SimpleQueue()
        for lane in args:
            call = rpc.rpc_async(self.ranks[lane], function, (lane, *args[lane]), {}, NO_TIMEOUT)
            call.add_done_callback(lambda done, lane=lane: replies.put((lane, done)))
        results: dict[int, Any] = {}
        watchdog, poll = Watchdog(timeout), _HeartbeatPoll(set(self.ranks))
        while len(results) < len(args):
            try:
                lane, call = replies.get(timeout=watchdog.tick)
            except Empty:
                self._check_alive()
                watchdog.check(self._heartbeats(poll, args.keys() - results.keys()))
            else:
                results[lane] = self._result(lane, call)
        return [results[lane] for lane in args]

    def _result(self, lane: int, call: Any) -> Any:
        """Return a finished call's result, or raise its error or the cause of a worker's death."""
        try:
            result = call.wait()
        except RuntimeError:
            # The connection breaks a moment before a dying process has its exit status.
            with suppress(subprocess.TimeoutExpired):
                self._processes[self.ranks[lane]].wait(5)
            self._check_alive()
            raise
        if isinstance(result, server.Failure):
            raise result.error
        return result

    def _check_alive(self) -> None:
        """Raise if a worker has ended, and say how."""
        for rank, process in self._processes.items():
            if (status := process.poll()) is not None:
                who = self._describe_worker(rank)
                if status < 0:
                    raise RunError(describe_kill(who, -status)) from None
                raise RunError(f"{who} exited with status {status}.") from None

    def _heartbeats(self, poll: "_HeartbeatPoll", busy: set[int]) -> dict[str, Heartbeat]:
        """Return the state of every worker process and of each busy lane, by its name."""
        silent, unbuilt = poll.ask(), Heartbeat(Activity.COMPUTING)
        workers = {
            self._describe_worker(rank): Heartbeat(Activity.WAITING, alive=rank not in silent)
            for rank in self._processes
        }
        return workers | {str(self._places[n]): poll.lanes.get(n, unbuilt) for n in sorted(busy)}

    def _describe_worker(self, rank: int) -> str:
        places = [str(place) for lane, place in enumerate(self._places) if self.ranks[lane] == rank]
        return f"the worker for {' and '.join(places)} (process {self._processes[rank].pid})"

    def _end_workers(self) -> None:
        """Kill the workers. None holds anything to save, and a frozen one obeys nothing gentler."""
        for process in self._processes.values():
            process.kill()
        while self._processes:
            self._processes.popitem()[1].communicate()


class _HeartbeatPoll:
    """Asks the workers for their lanes' heartbeats, without ever waiting for an answer."""

    def __init__(self, ranks: set[int]) -> None:
        self.lanes: dict[int, Heartbeat] = {}
        self._ranks = ranks
        self._questions: dict[int, Any] = {}

    def ask(self) -> set[int]:
        """Collect the answers, ask again, and return the ranks that have not yet answered."""
        silent = {rank for rank, question in self._questions.items() if not question.done()}
        for rank in self._ranks - silent:
            if rank in self._questions:
                with suppress(RuntimeError):  # A death shows in the exit status.
                    self.lanes |= self._questions[rank].wait()
            self._questions[rank] = rpc.rpc_async(rank, server.heartbeats, timeout=NO_TIMEOUT)
        return silent


def _announce(rank: int) -> None:
    """Note that a worker has joined. The worker calls this in the driver."""
    _joined.add(rank)
