"""Joins and leaves the RPC group. All uses of RPC's private names are here."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import rpc

DRIVER = 0
"""The driver's rank. Workers follow it."""
NO_TIMEOUT = 0
"""A call may take any time: the driver watches for progress instead."""


@dataclass(frozen=True)
class RpcGroup:
    """Where the processes find each other. The folder is needed only until all have joined."""

    folder: Path
    threads: int
    number: int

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
        with warnings.catch_warnings():
            # Every process would repeat it, and no user of the command can act on it.
            warnings.filterwarnings("ignore", "torch.distributed.rpc is deprecated")
            # With a world size, torch would also start gloo, which listens on TCP ports.
            rpc.init_rpc(f"rank{rank}", rank=rank, rpc_backend_options=options)


def leave_group(end_workers: Callable[[], None]) -> None:
    """End the workers and shut RPC down. A graceful shutdown would wait for ever for the dead."""
    # torch's C++ code warns of each connection that closes, and has no switch for it.
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        end_workers()
        rpc.shutdown(graceful=False)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
