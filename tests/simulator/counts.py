"""Counts what a program asks of the simulated GPUs.

An operator with a kernel of its own is one launch, as is a copy, though CUDA runs a few of them as
two or three kernels. `foreach.py` and `products.py` have the exceptions.
"""

import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_INTERNAL = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_lock = threading.Lock()
active = []
"""The counts that are being taken."""
sync_debug_mode = "default"


@dataclass
class Counts:
    """The work of all of a process's threads. `counts.launches.total()` gives a sum."""

    launches: Counter = field(default_factory=Counter)
    """By operator."""
    bytes_moved: Counter = field(default_factory=Counter)
    """What launches read and wrote, by operator."""
    host_waits: Counter = field(default_factory=Counter)
    """By source line."""
    unaligned_products: Counter = field(default_factory=Counter)
    """Products in 16 bits that cuBLAS's fastest kernels do not take, by source line and shapes."""
    peak_bytes: Counter = field(default_factory=Counter)
    """By device, as in "cuda:0". What was allocated before the counting began is included."""


@contextmanager
def counting():
    """Yield counts that grow until the block ends. Their peaks are filled in then."""
    counts = Counts()
    with _lock:
        _collect_peaks()
        active.append(counts)
    try:
        yield counts
    finally:
        with _lock:
            _collect_peaks()
            active[:] = [other for other in active if other is not counts]


def _collect_peaks():
    from tests.simulator.shim import USAGES  # Only a simulated process can import it.

    for index, usage in enumerate(USAGES):
        for counts in active:
            counts.peak_bytes |= Counter({f"cuda:{index}": usage.counted_peak})
        usage.counted_peak = usage.current


def record_launch(operator, bytes_moved, launches=1):
    with _lock:
        for counts in active:
            counts.launches[operator] += launches
            counts.bytes_moved[operator] += bytes_moved


def record_unaligned_product(shapes):
    with _lock:
        for counts in active:
            counts.unaligned_products[f"{_source_line()} {shapes}"] += 1


def record_host_wait(warns=True):
    """`warns` says whether `torch.cuda.set_sync_debug_mode` notices this kind of wait."""
    with _lock:
        for counts in active:
            counts.host_waits[_source_line()] += 1
    message = "called a synchronizing CUDA operation"
    if warns and sync_debug_mode == "error":
        raise RuntimeError(message)
    if warns and sync_debug_mode == "warn":
        warnings.warn_explicit(message, UserWarning, *_caller())


def _caller():
    """Return the innermost file and line outside torch and the simulator."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("autograd", 0)


def _source_line():
    file, line = _caller()
    return f"{'/'.join(Path(file).parts[-2:])}:{line}"
