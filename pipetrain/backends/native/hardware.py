"""Each rank's GPU and its share of the cores."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pipetrain.errors import UserError
from pipetrain.planning.placement import Place
from pipetrain.runtime.cores import share_of


@dataclass(frozen=True)
class Hardware:
    """What a rank can use. A batch system may show each rank other GPUs and cores."""

    host: str
    gpus: tuple[str, ...]
    """The UUID of each visible GPU."""
    cores: frozenset[int]

    @staticmethod
    def here(needs_gpu: bool) -> "Hardware":
        count = torch.cuda.device_count() if needs_gpu else 0
        return Hardware(
            socket.gethostname(),
            tuple(str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(count)),
            frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()),
        )


def assign_gpus(places: Sequence[Place], hardware: Sequence[Hardware]) -> list[int | None]:
    """For each rank, its GPU's number as that rank sees it; None for a lane on the CPU.

    On one host a place's number is its GPU, and each replica takes the next run of GPUs. Across
    hosts a number only names a lane, and the ranks of a host take its GPUs in order.
    """
    numbers = [place.index for place in places if place.kind == "cuda"]
    alike = len({(own.host, own.gpus) for own in hardware}) == 1
    owners: dict[str, int] = {}
    gpus: list[int | None] = []
    for rank, own in enumerate(hardware):
        replica, lane = divmod(rank, len(places))
        if places[lane].kind != "cuda":
            gpus.append(None)
            continue
        if alike:
            gpu: int | None = places[lane].index + replica * (max(numbers) - min(numbers) + 1)
        else:
            gpu = next((n for n, uuid in enumerate(own.gpus) if uuid not in owners), None)
        if gpu is None or gpu >= len(own.gpus) or own.gpus[gpu] in owners:
            wanted = "a GPU of its own" if gpu is None else f"GPU {gpu}"
            raise UserError(
                f"rank {rank} (replica {replica}, {places[lane]}) needs {wanted}, but it sees "
                f"{len(own.gpus)} GPU(s) on {own.host}, and native ranks cannot share one.\n"
                "  Use fewer lanes or replicas, or --pipeline-backend streams with "
                "--pipeline-share-devices."
            )
        owners[own.gpus[gpu]] = rank
        gpus.append(gpu)
    return gpus


def threads_of(rank: int, hardware: Sequence[Hardware], cores: int) -> int:
    own = hardware[rank]
    rivals = [r for r, h in enumerate(hardware) if (h.host, h.cores) == (own.host, own.cores)]
    return share_of(cores, len(rivals), rivals.index(rank))
