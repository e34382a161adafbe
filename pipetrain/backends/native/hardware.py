"""Each rank's GPU and its share of the cores."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pipetrain.errors import UserError
from pipetrain.planning.placement import Place
from pipetrain.runtime.cores import core_share


@dataclass(frozen=True)
class Hardware:
    """What a rank can use. A batch system may show each rank other GPUs and cores."""

    host: str
    gpus: tuple[str, ...]
    """The UUID of each visible GPU."""
    cores: frozenset[int]

    @staticmethod
    def detect(needs_gpu: bool) -> "Hardware":
        """Describe this process's host and cores, and its GPUs only if they are needed."""
        count = torch.cuda.device_count() if needs_gpu else 0
        return Hardware(
            socket.gethostname(),
            tuple(str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(count)),
            frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()),
        )


def assign_gpus(places: Sequence[Place], hardware: Sequence[Hardware]) -> list[int | None]:
    """Return each rank's GPU number as that rank sees it, or None for a lane on the CPU.

    On one host a place's number is its GPU, and each replica takes the next run of GPUs. Across
    hosts a number only names a lane, and the ranks of a host take its GPUs in order.
    """
    numbers = [place.index for place in places if place.kind == "cuda"]
    alike = len({(visible.host, visible.gpus) for visible in hardware}) == 1
    owners: dict[str, int] = {}
    gpus: list[int | None] = []
    for rank, visible in enumerate(hardware):
        replica, lane = divmod(rank, len(places))
        if places[lane].kind != "cuda":
            gpus.append(None)
            continue
        if alike:
            gpu: int | None = places[lane].index + replica * (max(numbers) - min(numbers) + 1)
        else:
            gpu = next((n for n, uuid in enumerate(visible.gpus) if uuid not in owners), None)
        if gpu is None or gpu >= len(visible.gpus) or visible.gpus[gpu] in owners:
            wanted = "a GPU of its own" if gpu is None else f"GPU {gpu}"
            raise UserError(
                f"rank {rank} (replica {replica}, {places[lane]}) needs {wanted}, but it sees "
                f"{len(visible.gpus)} GPU(s) on {visible.host}, and native ranks cannot share "
                "one.\n  Use fewer lanes or replicas, or --pipeline-backend streams with "
                "--pipeline-share-devices."
            )
        owners[visible.gpus[gpu]] = rank
        gpus.append(gpu)
    return gpus


def count_rank_threads(rank: int, hardware: Sequence[Hardware], cores: int) -> int:
    """Return a rank's share of the cores, among the ranks with its host and affinity mask."""
    visible = hardware[rank]
    sharers = [
        r for r, h in enumerate(hardware) if (h.host, h.cores) == (visible.host, visible.cores)
    ]
    return core_share(cores, len(sharers), sharers.index(rank))
