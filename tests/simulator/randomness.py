"""Random numbers that follow from a seed and an offset, as CUDA's do, but are other numbers."""

import threading

import torch

from tests.simulator import shim

DEFAULT_GENERATORS = tuple(torch.Generator(f"cuda:{index}") for index in range(len(shim.USAGES)))
_lock = threading.Lock()


def advance(generator=None):
    """Return the seed and offset for one kernel, from the generator or the current device's own."""
    if generator is None:
        generator = DEFAULT_GENERATORS[shim.current_device()]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with _lock:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
    return generator.initial_seed(), offset


def replay(seed, offset):
    """Return a CPU generator for the numbers at a seed and an offset."""
    return torch.Generator().manual_seed(hash((seed % 2**64, offset)))


def host_generator(generator=None):
    """Return a CPU generator for one kernel's numbers."""
    return replay(*advance(generator))
