"""Two native ranks, of which the second `raises`, `sticks` or has `nccl` fail in a forward pass."""

import sys
import time
from contextlib import closing

import torch

from pipetrain.backends import native
from tests.backends.puppets import ask, nap, puppet_job, the_faulty_line

NO_SHARED_MEMORY = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.27.5\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed. \n"
    "Last error:\n"
    "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)"
)


def fail_as_nccl():
    raise torch.distributed.DistBackendError(NO_SHARED_MEMORY)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    with (
        native.join(timeout=120) as team,
        closing(native.start(puppet_job("cpu:0", "cpu:1"), team)) as engine,
    ):
        assert ask(engine, 0, lambda: 3, chunks=2) == 6
        if sys.argv[1] == "sticks":
            team.monitor.watchdog.timeout = 5  # Starting may take longer.
            team.run_on_leader(lambda: time.sleep(7))  # Saving may take any time.
        faults = {"raises": the_faulty_line, "sticks": nap(600), "nccl": fail_as_nccl}
        ask(engine, 1, faults[sys.argv[1]])
