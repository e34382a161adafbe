"""Python's side of shim.cpp."""

import ctypes
import os

import torch

from tests.simulator import SHIM_VARIABLE
from tests.simulator.cards import CARD


class Usage(ctypes.Structure):
    """A device's allocated bytes. torch.cuda resets `peak`, and `counting` resets the other."""

    _fields_ = [(name, ctypes.c_int64) for name in ("current", "peak", "counted_peak")]


_library = ctypes.PyDLL(os.environ[SHIM_VARIABLE])
_library.usage.restype = ctypes.POINTER(Usage)
_library.configure(len(CARD.visible), ctypes.c_int64(CARD.memory))

USAGES = [_library.usage(index).contents for index in range(len(CARD.visible))]

on_host = torch.ops.simulator.on_host.default
"""Returns a CPU tensor over a device's tensor's memory."""
on_device = torch.ops.simulator.on_device.default
"""Returns a tensor on the device with this index, over a CPU tensor's memory."""
follow_resize = torch.ops.simulator.follow_resize.default


def current_device():
    return _library.current_device()


def set_device(index):
    _library.set_device(index)


def device_index(device=None):
    """Return the number of a device that is given in any of torch's ways."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        return current_device()
    if index >= len(USAGES):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index
