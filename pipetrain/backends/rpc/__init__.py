"""The backend on torch.distributed.rpc: a driver and its worker processes, on one host."""

from contextlib import AbstractContextManager, nullcontext

from pipetrain.backends.rpc.engine import RpcEngine
from pipetrain.backends.rpc.network import require_rpc
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import Solo, Team


def join(timeout: float) -> AbstractContextManager[Team]:
    require_rpc()
    return nullcontext(Solo())


def start(job: Job, team: Team) -> Engine:
    return RpcEngine(job)
