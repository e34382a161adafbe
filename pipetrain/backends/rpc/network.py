"""Joining and leaving the RPC group. All uses of RPC's private names are here."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed import rpc

from pipetrain.errors import UserError

DRIVER = 0
"""The driver's rank. Workers follow it."""
NO_TIMEOUT = 0
"""A call may take any time: the driver watches for progress instead."""


def require_rpc() -> None:
    if not (rpc.is_available() and hasattr(rpc, "TensorPipeAgent")):
        raise UserError(
            f"the rpc backend needs torch.distributed.rpc, which this build of torch "
            f"({torch.__version__}) lacks. Install a Linux build, or name no workers in "
            "--pipeline-devices and use --pipeline-backend streams or native."
        )


@dataclass(frozen=True)
class RpcGroup:
    """Where the processes find each other. The folder is needed only until all have joined."""

    folder: Path
    threads: int
    number: int

    @staticmethod
    def at(folder: Path, lanes: int) -> "RpcGroup":
        # Each lane's call occupies a thread; the rest deliver messages meanwhile.
        return RpcGroup(folder, lanes + 4, rpc._init_counter)

    def join(self, rank: int) -> None:
        # torch keys the store by how often this process has joined a group before.
        rpc._init_counter = self.number
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{self.folder / 'store'}",
            num_worker_threads=self.threads,
            _transports=["shm"],
            _channels=["cma", "basic"],
        )
        # With a world size, torch would also start gloo, which listens on TCP ports.
        rpc.init_rpc(f"rank{rank}", rank=rank, rpc_backend_options=options)


def leave(end_workers: Callable[[], None]) -> None:
    """Not gracefully, which would wait for ever for a process that has died."""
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
