"""Times messages between two native ranks on this host, there and back.

python -m benchmarks.messages
"""

import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from pipetrain.backends import native
from pipetrain.backends.native.launcher import run_ranks
from pipetrain.backends.native.link import RankLink
from pipetrain.planning.plan import Route
from pipetrain.runtime.tensors import PIECE_ELEMENTS
from pipetrain.system.environment import launched_world_size

ROUNDS, TRIPS = 5, 200
VALUES = {
    "a step's tokens, 320 hypotheses": tuple(np.arange(size) for size in (320, 320, 320, 64)),
    "a step's activations, 5 x 512": torch.ones(5, 512),
    "a step's activations, 320 x 512": torch.ones(320, 512),
    "a checkpoint's piece, 2 MiB": torch.ones(PIECE_ELEMENTS),
}


def measure(link: RankLink, rank: int, value: object) -> tuple[float, float]:
    """Return the microseconds of a round trip on the clock, and those of this rank's CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    for trip in range(TRIPS):
        key = Route("x", 0, 1, True), (0, trip)
        if rank == 0:
            link.put(1, key, value)
            link.take(key)
        else:
            link.put(0, key, link.take(key))
    return (time.perf_counter() - wall) * 1e6 / TRIPS, (time.process_time() - cpu) * 1e6 / TRIPS


def main() -> None:
    with native.join(timeout=600) as team:
        link = RankLink(dist.group.WORLD, "cpu")
        for name, value in VALUES.items():
            with link.listen():
                wall, cpu = np.min([measure(link, team.rank, value) for _ in range(ROUNDS)], 0)
            if team.is_leader:
                print(f"{name:34}{wall:8.0f} us{cpu:8.0f} us of a rank's CPU")
        link.close()


if __name__ == "__main__":
    if launched_world_size():
        main()
    else:
        sys.exit(run_ranks([sys.executable, "-m", "benchmarks.messages"], 2, 600))
