"""Whether the kernels can run in this process."""

import logging
import threading
from functools import cache

import torch

from pipetrain.kernels.accumulate import add_
from pipetrain.runtime.jit import can_compile

log = logging.getLogger(__name__)

_first_call = threading.Lock()


@cache
def kernels_can_run() -> bool:
    """Try a small kernel once. If that fails, log one line with the reason."""
    with _first_call:  # Several lanes ask at the same time.
        return _try_a_kernel()


@cache
def _try_a_kernel() -> bool:
    reason = "this process may not run code that it compiles"
    if can_compile():
        try:
            add_(*torch.zeros(2, 1, dtype=torch.float32, device="cpu"))
            return True
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            reason = f"llvmlite does not work here ({str(error).strip().splitlines()[0]})"
    log.info(f"{reason}, so pipetrain uses slower CPU operators")
    return False


def has_bf16_units() -> bool:
    """Return whether the CPU has AMX or AVX-512 BF16 on x86, or their like on ARM."""
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
