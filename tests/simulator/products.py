"""Matrix products as cuBLAS does them: summed in fp32, and optionally returned in it.

The rules are those of torch's native/cuda/Blas.cpp.
"""

import torch

from tests.simulator import counts
from tests.simulator.cards import CARD
from tests.simulator.kernels import check

_HALVES = (torch.float16, torch.bfloat16)


def _product(dims):
    """Return the body of `mm` or `bmm`."""

    def body(left, right, out_dtype=None, *, out=None):
        return _multiply(dims, None, left, right, out_dtype, 0, 1, out)

    return body


def _sum(dims, in_place=False):
    """Return the body of `addmm` or `baddbmm`."""

    def body(addend, left, right, out_dtype=None, *, beta=1, alpha=1, out=None):
        return _multiply(
            dims, addend, left, right, out_dtype, beta, alpha, addend if in_place else out
        )

    return body


def _multiply(dims, addend, left, right, out_dtype, beta, alpha, out):
    dtype = out_dtype or left.dtype
    _check_arguments(dims, addend, left, right, dtype, out)
    wide = torch.float32 if left.dtype in _HALVES else left.dtype
    result = (torch.mm if dims == 2 else torch.bmm)(left.to(wide), right.to(wide))
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result.add_(addend.to(wide).expand_as(result), alpha=beta)
        is_bias = dims == 2 and addend.dim() == 1 and beta == 1 and addend.dtype == dtype
        if addend is not out and not is_bias:
            # cuBLAS adds to its output, so torch first copies the addend there.
            counts.record_launch("copy_", 2 * result.numel() * dtype.itemsize)

    if out is None:
        out = result.to(dtype)
    else:
        if out.shape != result.shape:
            check(out is not addend and not out_dtype, f"out must have the shape {result.shape}")
            out.resize_(result.shape)
        out.copy_(result)
    if counts.active and left.dtype in _HALVES and not all(map(_is_aligned, (left, right, out))):
        counts.record_unaligned_product(f"{list(left.shape)} @ {list(right.shape)}")
    return out


def _check_arguments(dims, addend, left, right, dtype, out):
    check(left.dim() == right.dim() == dims, f"both factors must have {dims} dimensions")
    check(
        left.dtype == right.dtype,
        f"mat1 and mat2 must have the same dtype, but got {left.dtype} and {right.dtype}",
    )
    check(left.is_floating_point() or left.is_complex(), f"addmm_cuda not implemented for {dtype}")
    if dtype != left.dtype:
        check(
            dtype == torch.float32 and left.dtype in _HALVES,
            "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
        )
        check(
            left.dtype == torch.float16 or CARD.capability >= (8, 0),
            "bf16 products with fp32 output need compute capability 8.0 or higher",
        )
    check(
        addend is None or addend.dtype in (dtype, left.dtype),
        "self dtype must match either out_dtype or mat1 dtype",
    )
    check(out is None or out.dtype == dtype, f"Expected out tensor to have dtype {dtype}")


def _is_aligned(matrix):
    """Say whether each row, or each column, starts and ends on a multiple of 16 bytes."""
    *_, rows, columns = matrix.shape
    by_columns = matrix.stride(-2) == 1 and (matrix.stride(-1) != 1 or columns == 1 < rows)
    if by_columns:
        matrix = matrix.mT
    steps = [step for n, step in zip(matrix.shape[:-1], matrix.stride(), strict=False) if n > 1]
    lengths = [matrix.shape[-1], matrix.storage_offset(), *steps]
    return matrix.numel() == 0 or all(n * matrix.itemsize % 16 == 0 for n in lengths)


_PLAIN = {"mm": _product(2), "bmm": _product(3), "addmm": _sum(2), "baddbmm": _sum(3)}
BODIES = {"addmm_": _sum(2, in_place=True), "baddbmm_": _sum(3, in_place=True)} | {
    name + overload: body
    for name, body in _PLAIN.items()
    for overload in ("", ".out", ".dtype", ".dtype_out")
}
