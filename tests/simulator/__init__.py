"""Simulated GPUs for a CPU build of torch.

    python -m tests.simulator ARGS...      runs `python ARGS...`, and its children, on them

Host memory is labelled `cuda:0` to `cuda:3`, and the CPU's kernels run under CUDA's dispatch key.
So autocast, the front end of attention and every `is_cuda` branch run as they do on a GPU. Tensors
on different devices do not mix, unwritten memory is NaN, and operators that only CUDA has keep its
rules. `counts.counting()` counts what a program asks of the device, and `cards.py` says how to
choose the card.

Work is done when its call returns, so a missing wait between streams goes unnoticed. Nothing here
tells how long a kernel takes, and there is no cuDNN.
"""

import os

SHIM_VARIABLE = "SIMULATED_GPU_SHIM"
"""Holds the compiled shim's path, in every process that has simulated GPUs."""


def is_active():
    """Say whether this process's GPUs are simulated."""
    return SHIM_VARIABLE in os.environ
