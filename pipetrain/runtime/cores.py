"""Dividing the CPU among lanes."""

import joblib
import torch


def usable_cores() -> int:
    """Within the affinity mask, a container's quota and OMP_NUM_THREADS."""
    return max(1, min(torch.get_num_threads(), joblib.cpu_count()))


def share_of(cores: int, lanes: int, lane: int) -> int:
    return max(1, cores // lanes + (lane < cores % lanes))


def use_threads(count: int) -> None:
    """Set the intra-op threads of the calling thread alone."""
    torch.get_num_threads()  # Until a thread has asked, it follows any thread's setting.
    torch.set_num_threads(count)
