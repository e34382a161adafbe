"""Products with a weight, by whatever is fastest at them on this processor."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain import kernels
from pipetrain.kernels.products import multiply
from pipetrain.kernels.sums import add_rows_to, add_to

_WORTH_A_KERNEL = 1 << 20  # Multiplications.
_LARGE = 1 << 17  # Weights. With fewer, a call of oneDNN costs more than it gains.
_PANEL = 1 << 20  # Weights whose gradient is converted at once on a CPU, to stay in its cache.
_CPU_INFO = Path("/proc/cpuinfo")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where no gradient is wanted."""
    if not _mkl_is_slow(x, weight):
        return F.linear(x, weight, bias)
    if _for_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    out = x.new_empty(len(x), len(weight))
    return multiply(out, x.contiguous(), weight, bias, flip_right=True)


def project_back(slopes: Tensor, weight: Tensor) -> Tensor:
    """`slopes @ weight`"""
    if not _mkl_is_slow(slopes, weight):
        return torch.mm(slopes, weight)
    if _for_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(slopes, weight.T, None, "none", [], "")
    return multiply(slopes.new_empty(len(slopes), weight.shape[1]), slopes.contiguous(), weight)


def add_product(gradient: Tensor, slopes: Tensor, x: Tensor) -> None:
    """`gradient += slopes.T @ x`, where the gradient may have more precision."""
    if _mkl_is_slow(x, gradient):
        multiply(gradient, slopes.contiguous(), x.contiguous(), flip_left=True, adding=True)
    elif gradient.dtype == x.dtype:
        gradient.addmm_(slopes.T, x)
    elif not (kernels.takes(x) and kernels.takes(gradient)):
        gradient.add_(slopes.T @ x)
    else:
        rows = max(1, _PANEL // x.shape[1])
        for panel, own in zip(gradient.split(rows), slopes.split(rows, 1), strict=True):
            add_to(panel, own.T @ x)


def add_rows(gradient: Tensor, slopes: Tensor) -> None:
    if kernels.takes(slopes) and kernels.takes(gradient):
        add_rows_to(gradient, slopes)
    else:
        gradient.add_(slopes.sum(0))


def _mkl_is_slow(x: Tensor, weight: Tensor) -> bool:
    """torch gives float32 to MKL, which holds back on AMD's processors."""
    return (
        x.shape[0] * weight.numel() >= _WORTH_A_KERNEL
        and x.dtype == weight.dtype == torch.float32
        and _is_amd()
        and kernels.takes(x)
    )


def _for_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _LARGE and _onednn_is_fast()


@cache
def _is_amd() -> bool:
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


@cache
def _onednn_is_fast() -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")
