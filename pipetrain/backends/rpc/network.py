"""Joins and leaves the RPC group. RPC's private names are used only here and in `access`."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch.distributed import rpc

from pipetrain.backends.rpc import access

DRIVER = 0
"""The driver's rank. Workers follow it."""
NO_TIMEOUT = 0
"""A call may take any time: the driver watches for progress instead."""

_addresses: set[bytes] = set()
"""Where this process listens for the others."""


@dataclass(frozen=True)
class RpcGroup:
    """Where the processes find each other. The folder is needed only until all have joined."""

    folder: Path
    threads: int
    number: int
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)

    @staticmethod
    def at(folder: Path, lanes: int) -> "RpcGroup":
        """Describe a new group that meets through a file in `folder`."""
        # Each lane's call occupies a thread; the rest deliver messages meanwhile.
        return RpcGroup(folder, lanes + 4, rpc._init_counter)

    def join(self, rank: int) -> None:
        """Start RPC in this process, over shared memory only."""
        # torch keys the store by how often this process has joined a group before.
        rpc._init_counter = self.number
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{self.folder / 'store'}",
            num_worker_threads=self.threads,
            _transports=["shm"],
            _channels=["cma", "basic"],
        )
        access.require_secret(self.secret)
        others = access.listening_addresses()
        with warnings.catch_warnings():
            # Every process would repeat it, and no user of the command can act on it.
            warnings.filterwarnings("ignore", "torch.distributed.rpc is deprecated")
            # With a world size, torch would also start gloo, which listens on TCP ports.
            rpc.init_rpc(f"rank{rank}", rank=rank, rpc_backend_options=options)
        _addresses.update(access.listening_addresses() - others)


def connect_to(ranks: Iterable[int]) -> None:
    """Open this process's connections to these ranks, which torch would leave to the first call."""
    for rank in ranks:
        rpc.rpc_sync(rank, os.getpid, timeout=NO_TIMEOUT)


def stop_listening() -> None:
    """Let nothing else connect to this process. All of the group must have called `connect_to`."""
    with _without_warnings():
        access.stop_listening(_addresses)
        # TensorPipe's thread is past its warning once it has served another call.
        connect_to([rpc.get_worker_info().id])
    _addresses.clear()


def leave_group(end_workers: Callable[[], None]) -> None:
    """End the workers and shut RPC down. A graceful shutdown would wait for ever for the dead."""
    with _without_warnings():
        end_workers()
        rpc.shutdown(graceful=False)
    access.drop_secret()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Mute standard error. torch's C++ code warns of each socket that closes, and has no switch."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
