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

from pipetrain.backends.failures import killed
from pipetrain.backends.rpc import server
from pipetrain.backends.rpc.network import DRIVER, NO_TIMEOUT, RpcGroup, leave
from pipetrain.backends.watchdog import Activity, Pulse, Watchdog
from pipetrain.errors import RunError
from pipetrain.planning.placement import Place
from pipetrain.system.signals import STOP_SIGNALS

START_TIMEOUT = 120.0
"""Seconds for importing torch and building blocks, where the job's own timeout is shorter."""

_COMMAND = [sys.executable, "-P", "-c", f"from {server.__name__} import main; main()"]
_joined: set[int] = set()


class Processes:
    """Any failure ends all the workers, since their lanes may be in the middle of a step."""

    def __init__(self, places: Sequence[Place], timeout: float) -> None:
        self._places = places
        owners = [place.worker or place for place in places]
        distinct = list(dict.fromkeys(owners))
        self.ranks = [DRIVER + 1 + distinct.index(owner) for owner in owners]
        """Of each lane's process."""
        self._processes: dict[int, subprocess.Popen] = {}
        with ExitStack() as stack, tempfile.TemporaryDirectory(prefix="pipetrain-rpc-") as folder:
            group = RpcGroup.at(Path(folder), len(places))
            group.join(DRIVER)
            stack.callback(leave, self._end_workers)
            _joined.clear()
            for rank in sorted(set(self.ranks)):
                self._spawn(group, rank)
            self._await_workers(max(timeout, START_TIMEOUT))
            self._cleanup = stack.pop_all()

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
        for _ in range(round(timeout / 0.02)):
            self._check_alive()
            if not (late := self._processes.keys() - _joined):
                return
            time.sleep(0.02)
        raise RunError(f"{self._name(min(late))} did not start within {timeout:g} seconds.")

    def _run(self, function: Callable, args: Mapping[int, tuple], timeout: float) -> list[Any]:
        replies: SimpleQueue = SimpleQueue()
        for lane in args:
            call = rpc.rpc_async(self.ranks[lane], function, (lane, *args[lane]), {}, NO_TIMEOUT)
            call.add_done_callback(lambda done, lane=lane: replies.put((lane, done)))
        results: dict[int, Any] = {}
        watchdog, poll = Watchdog(timeout), _Poll(set(self.ranks))
        while len(results) < len(args):
            try:
                lane, call = replies.get(timeout=watchdog.tick)
            except Empty:
                self._check_alive()
                watchdog.check(self._pulses(poll, args.keys() - results.keys()))
            else:
                results[lane] = self._result(lane, call)
        return [results[lane] for lane in args]

    def _result(self, lane: int, call: Any) -> Any:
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
        for rank, process in self._processes.items():
            if (status := process.poll()) is not None:
                who = self._name(rank)
                cause = (
                    killed(who, -status) if status < 0 else f"{who} exited with status {status}."
                )
                raise RunError(cause) from None

    def _pulses(self, poll: "_Poll", busy: set[int]) -> dict[str, Pulse]:
        silent, unbuilt = poll.ask(), Pulse(Activity.COMPUTING)
        return {
            **{
                self._name(r): Pulse(Activity.WAITING, alive=r not in silent)
                for r in self._processes
            },
            **{str(self._places[lane]): poll.lanes.get(lane, unbuilt) for lane in sorted(busy)},
        }

    def _name(self, rank: int) -> str:
        places = [str(p) for p, own in zip(self._places, self.ranks, strict=True) if own == rank]
        return f"the worker for {' and '.join(places)} (process {self._processes[rank].pid})"

    def _end_workers(self) -> None:
        """They hold nothing that must be saved, and a frozen one obeys nothing gentler."""
        for process in self._processes.values():
            process.kill()
        while self._processes:
            self._processes.popitem()[1].communicate()


class _Poll:
    """Asks the workers for their lanes' pulses, without ever waiting for an answer."""

    def __init__(self, ranks: set[int]) -> None:
        self.lanes: dict[int, Pulse] = {}
        self._ranks = ranks
        self._questions: dict[int, Any] = {}

    def ask(self) -> set[int]:
        """Returns the ranks that have not answered the latest question."""
        silent = {rank for rank, question in self._questions.items() if not question.done()}
        for rank in self._ranks - silent:
            if rank in self._questions:
                with suppress(RuntimeError):  # A death shows in the exit status.
                    self.lanes |= self._questions[rank].wait()
            self._questions[rank] = rpc.rpc_async(rank, server.pulses, timeout=NO_TIMEOUT)
        return silent


def _announce(rank: int) -> None:
    _joined.add(rank)
