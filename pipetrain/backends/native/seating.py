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
class Seat:
    """What a rank can use. A batch system may show each rank other GPUs and cores."""

    host: str
    gpus: tuple[str, ...]
    """The UUID of each visible GPU."""
    cores: frozenset[int]

    @staticmethod
    def here(needs_gpu: bool) -> "Seat":
        count = torch.cuda.device_count() if needs_gpu else 0
        return Seat(
            socket.gethostname(),
            tuple(str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(count)),
            frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()),
        )


def assign_gpus(places: Sequence[Place], seats: Sequence[Seat]) -> list[int | None]:
    """For each rank, its GPU's number as that rank sees it; None for a lane on the CPU.

    On one host a place's number is its GPU, and each replica takes the next run of GPUs. Across
    hosts a number only names a lane, and the ranks of a host take its GPUs in order.
    """
    numbers = [place.index for place in places if place.kind == "cuda"]
    alike = len({(seat.host, seat.gpus) for seat in seats}) == 1
    owners: dict[str, int] = {}
    gpus: list[int | None] = []
    for rank, seat in enumerate(seats):
        replica, lane = divmod(rank, len(places))
        if places[lane].kind != "cuda":
            gpus.append(None)
            continue
        if alike:
            gpu: int | None = places[lane].index + replica * (max(numbers) - min(numbers) + 1)
        else:
            gpu = next((n for n, uuid in enumerate(seat.gpus) if uuid not in owners), None)
        if gpu is None or gpu >= len(seat.gpus) or seat.gpus[gpu] in owners:
            wanted = "a GPU of its own" if gpu is None else f"GPU {gpu}"
            raise UserError(
                f"rank {rank} (replica {replica}, {places[lane]}) needs {wanted}, but it sees "
                f"{len(seat.gpus)} GPU(s) on {seat.host}, and native ranks cannot share one.\n"
                "  Use fewer lanes or replicas, or --pipeline-backend streams with "
                "--pipeline-share-devices."
            )
        owners[seat.gpus[gpu]] = rank
        gpus.append(gpu)
    return gpus


def threads_of(rank: int, seats: Sequence[Seat], cores: int) -> int:
    own = seats[rank]
    rivals = [r for r, seat in enumerate(seats) if (seat.host, seat.cores) == (own.host, own.cores)]
    return share_of(cores, len(rivals), rivals.index(rank))
