"""How much memory tensors take, and how much a device has."""

import ctypes
import platform
import resource
import sys
import weakref
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipetrain.runtime.values import tensors_in

_GPU_SHARE = 0.9  # The rest goes to the CUDA context and to gaps in the allocator's blocks.
_SPARE_ON_CPU = 16 << 20  # Little beside torch itself, and enough for a small model.
_GLIBC = platform.libc_ver()[0] == "glibc"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_STATUS = Path("/proc/self/status")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


class TensorMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that this thread makes within the `with`, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which is slower than a profile.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        old = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in old:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    """Return the storages of a value's dense tensors, by their `id`."""
    dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def bytes_in(value: Any) -> int:
    """Return the total size of the tensors in a value."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def device_capacity(device: str) -> float:
    """Return the bytes that tensors may take on a device."""
    if device != "cpu":
        return _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
    host = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(host, int(limit)) if limit.isdigit() else host


def spare_bytes(device: str) -> float:
    """Return the bytes that a lane may briefly take beyond its peak in training."""
    return torch.cuda.mem_get_info(device)[0] / 4 if device.startswith("cuda") else _SPARE_ON_CPU


def free_gpu_bytes(device: str) -> float:
    """Return the bytes that further tensors may take on a GPU, which other programs may share."""
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    within_share = device_capacity(device) - torch.cuda.memory_allocated(device)
    # Weights that fill the share still leave something to work in.
    return min(_GPU_SHARE * free, max(within_share, free / 2))


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Return whether an error, or its cause, is that of a GPU's allocator."""
    return any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__))


def return_freed_memory(device: str) -> None:
    """Give the allocator's cached memory back, before work with tensors of other sizes."""
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
    elif _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system and faulting them back."""
    if _GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
        mallopt(_M_TOP_PAD, 64 << 20)  # The size of one of a thread's heaps.
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def peak_memory_bytes(device: str) -> int:
    """Return this process's peak bytes: of tensors on a GPU, or all resident memory on a CPU."""
    if device.startswith("cuda"):
        return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]
    # On Linux, getrusage includes the peak of the process that started this one.
    if _STATUS.exists() and (kibibytes := _STATUS.read_bytes().partition(b"VmHWM:")[2]):
        return 1024 * int(kibibytes.split()[0])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
