"""Engines that run a plan. None of them knows translation, and each is imported on use."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pipetrain.errors import UserError
from pipetrain.planning.placement import Place
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import Team


class Backend(Protocol):
    """What the package of each backend offers."""

    def join(self, timeout: float) -> AbstractContextManager[Team]:
        """Meet the other processes that run this command, if there are any."""

    def start(self, job: Job, team: Team) -> Engine:
        """Build the job's lanes, and return their engine."""


def choose_backend(
    wanted: str, places: Sequence[Place], replicas: int, ranks: int
) -> tuple[str, str]:
    """Return a backend's name and the reason for it. `ranks` counts those already started."""
    needs = []
    if any(place.worker for place in places):
        needs.append(("rpc", "a place names a worker"))
    if replicas > 1:
        needs.append(("native", f"there are {replicas} replicas"))
    if ranks > 1 or (ranks and wanted == "auto" and not needs):
        needs.append(("native", "torchrun or Slurm started this process"))
    if wanted != "auto":
        name, reason = wanted, "--pipeline-backend asks for it"
    else:
        name, reason = needs[0] if needs else ("streams", "one process can serve every lane")
    for needed, why in needs:
        if needed != name:
            raise UserError(
                f"the {name} backend was chosen because {reason}, but {why}, "
                f"which needs the {needed} backend. Change one of the two."
            )
    return name, reason


def load_backend(name: str) -> Backend:
    """Import a backend's package by its name."""
    return importlib.import_module(f"{__name__}.{name}")
