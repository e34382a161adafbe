"""Two native ranks, of which the second `raises` or `sticks` in a forward pass."""

import sys
import time
from contextlib import closing

import torch

from pipetrain.backends import native
from tests.backends.puppets import ask, nap, puppet_job, the_faulty_line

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
        ask(engine, 1, {"raises": the_faulty_line, "sticks": nap(600)}[sys.argv[1]])
