"""Replaces the functions of `torch.cuda` that call CUDA's runtime. The rest are built on these."""

from types import SimpleNamespace

import torch

from tests.simulator import counts, randomness, shim, streams
from tests.simulator.cards import CARD


def set_device(device):
    if device != -1:
        shim.set_device(shim.device_index(device))


def exchange_device(index):
    previous = shim.current_device()
    set_device(index)
    return previous


def get_device_properties(device=None):
    return SimpleNamespace(
        name=CARD.name,
        major=CARD.capability[0],
        minor=CARD.capability[1],
        total_memory=CARD.memory,
        multi_processor_count=108,
        uuid=f"00000000-0000-0000-0000-{CARD.visible[shim.device_index(device)]:012}",
    )


def mem_get_info(device=None):
    return CARD.memory - _usage(device).current, CARD.memory


def memory_stats_as_nested_dict(device=None):
    """Freed memory is not cached, so as much is reserved as is allocated."""
    usage = _usage(device)
    pools = {"all": {"current": usage.current, "peak": usage.peak}}
    return dict.fromkeys(["allocated_bytes", "reserved_bytes", "active_bytes"], pools)


def reset_peak_memory_stats(device=None):
    usage = _usage(device)
    usage.peak = usage.current


def set_sync_debug_mode(mode):
    counts.sync_debug_mode = ("default", "warn", "error")[mode] if isinstance(mode, int) else mode


def new_storage(cls, *args, **kwargs):
    """Copying and loading a tensor make a bare storage, which torch's own code refuses for CUDA."""
    if torch.device(kwargs.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()


def _usage(device):
    return shim.USAGES[shim.device_index(device)]


def install():
    replacements = {
        "_initialized": bool(CARD.visible),
        "is_available": lambda: bool(CARD.visible),
        "device_count": lambda: len(CARD.visible),
        "current_device": shim.current_device,
        "set_device": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": get_device_properties,
        "get_arch_list": lambda: [f"sm_{number}" for number in CARD.architectures],
        "default_generators": randomness.DEFAULT_GENERATORS,
        "mem_get_info": mem_get_info,
        "memory_stats_as_nested_dict": memory_stats_as_nested_dict,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "empty_cache": lambda: None,
        "set_sync_debug_mode": set_sync_debug_mode,
        "is_current_stream_capturing": lambda: False,
        "_sleep": lambda cycles: None,
    }
    for name in ("Event", "Stream", "stream", "set_stream", "current_stream", "default_stream"):
        replacements[name] = getattr(streams, name)
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        for name, replacement in replacements.items():
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.cuda.synchronize = torch.accelerator.synchronize = streams.synchronize
    torch.Tensor.record_stream = streams.record_stream
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch._C._cuda_getDevice = shim.current_device
    torch.version.cuda = CARD.cuda
