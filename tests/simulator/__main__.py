"""Replaces this process by `python ARGS...` on simulated GPUs."""

import os
import sys

from tests.simulator.building import Unavailable, simulated_environment

try:
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], simulated_environment())
except Unavailable as reason:
    sys.exit(f"error: {reason}")
