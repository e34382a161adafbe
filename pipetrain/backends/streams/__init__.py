"""The built-in backend: one process, with a thread and a compute stream for each lane."""

from contextlib import AbstractContextManager, nullcontext

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import SoloTeam, Team


def join(timeout: float) -> AbstractContextManager[Team]:
    return nullcontext(SoloTeam())


def start(job: Job, team: Team) -> Engine:
    return StreamsEngine(job)
