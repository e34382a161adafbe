"""Products with a weight, by the library that is fastest at them on this processor."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGE = 1 << 17  # Weights. With fewer, a call of oneDNN costs more than it gains.
_CPU_INFO = Path("/proc/cpuinfo")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where no gradient is wanted."""
    large = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE
    if large and _prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@cache
def _prefers_onednn() -> bool:
    """torch gives float32 to MKL, which leaves AVX-512 unused on AMD's processors."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and _CPU_INFO.exists()
        and "AuthenticAMD" in _CPU_INFO.read_text()
    )
