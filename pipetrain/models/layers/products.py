"""Products with a weight, by the library that is fastest at them on this processor."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGE = 1 << 17  # Weights. With fewer, a call of oneDNN costs more than it gains.
_MANY_ROWS = 1024  # With fewer, transposing for oneDNN costs more than it gains.
_PANEL = 1 << 20  # Weights whose gradient is converted at once on a CPU, to stay in its cache.
_CPU_INFO = Path("/proc/cpuinfo")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where no gradient is wanted."""
    if _for_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def project_back(slopes: Tensor, weight: Tensor) -> Tensor:
    """`slopes @ weight`"""
    return project(slopes, weight.T) if _for_onednn(weight) else torch.mm(slopes, weight)


def add_product(gradient: Tensor, slopes: Tensor, x: Tensor) -> None:
    """`gradient += slopes.T @ x`, where the gradient may have more precision."""
    if gradient.dtype == x.dtype and not (x.shape[0] >= _MANY_ROWS and _for_onednn(gradient)):
        gradient.addmm_(slopes.T, x)
    elif not gradient.is_cpu:
        gradient.add_(slopes.T @ x)
    else:
        rows = max(1, _PANEL // x.shape[1])
        for panel, own in zip(gradient.split(rows), slopes.split(rows, 1), strict=True):
            panel.add_(project(own.T, x.T) if x.dtype == panel.dtype else own.T @ x)


def _for_onednn(weight: Tensor) -> bool:
    large = weight.numel() >= _LARGE and weight.is_cpu and weight.dtype == torch.float32
    return large and _prefers_onednn()


@cache
def _prefers_onednn() -> bool:
    """torch gives float32 to MKL, which leaves AVX-512 unused on AMD's processors."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and _CPU_INFO.exists()
        and "AuthenticAMD" in _CPU_INFO.read_text()
    )
