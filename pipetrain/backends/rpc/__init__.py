"""The backend on torch.distributed.rpc: a driver and its worker processes, on one host."""

import importlib
from contextlib import AbstractContextManager, nullcontext

import torch

from pipetrain.errors import UserError
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import SoloTeam, Team

_NEEDED = ("TensorPipeAgent", "TensorPipeRpcBackendOptions", "init_rpc", "_init_counter")


def join(timeout: float) -> AbstractContextManager[Team]:
    """Check that torch has RPC. The driver alone runs the command, so it is the whole team."""
    if not _has_rpc():
        raise UserError(
            f"the rpc backend needs torch.distributed.rpc, which torch {torch.__version__} lacks "
            "here. torch has deprecated it, and builds it only for Linux. Name no workers in "
            "--pipeline-devices, and use --pipeline-backend native for a process on each device, "
            "or --pipeline-backend streams."
        )
    return nullcontext(SoloTeam())


def start(job: Job, team: Team) -> Engine:
    from pipetrain.backends.rpc.engine import RpcEngine  # Importing this needs RPC.

    return RpcEngine(job)


def _has_rpc() -> bool:
    try:
        rpc = importlib.import_module("torch.distributed.rpc")
    except ImportError:
        return False
    has_pickler = hasattr(getattr(rpc, "internal", None), "_internal_rpc_pickler")
    return has_pickler and all(hasattr(rpc, name) for name in _NEEDED) and rpc.is_available()
