"""The backend on torch.distributed.pipelining: a process, or rank, for each lane of each replica.

Every rank runs the same command. Rank `replica * lanes + lane` serves that lane of that replica.
"""

from pipetrain.backends.native.launcher import launch
from pipetrain.backends.native.team import RankTeam, join
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import Team

__all__ = ["join", "launch", "start"]


def start(job: Job, team: Team) -> Engine:
    # torch's pipelining takes seconds to import, and the launcher has no use for it.
    from pipetrain.backends.native.engine import NativeEngine

    assert isinstance(team, RankTeam)
    return NativeEngine(job, team)
