"""Stands in for bitsandbytes, whose CUDA kernels need a real GPU. It has the one that we call."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

import torch

from tests.simulator.kernels import Kernel, check

_library = torch.library.Library("bitsandbytes", "DEF")


def _levels():
    """Return QLoRA's 16 levels: zero, and quantiles of the normal distribution on either side."""
    negative, positive = (
        torch.special.ndtri(torch.linspace(0.9677083, 0.5, count + 1)[:-1].double())
        for count in (7, 8)
    )
    levels = torch.cat([-negative, torch.zeros(1), positive]).sort().values
    return (levels / levels[-1]).float()


def _dequantize(codes, scales, block, kind, shape, dtype):
    size = torch.Size(shape).numel()
    check(kind == "nf4" and dtype.itemsize <= 4, "only nf4, and into 16 or 32 bits")
    check(scales.dtype == torch.float32 and scales.is_contiguous(), "wrong scales")
    check((len(codes), len(scales)) == (-(-size // 2), -(-size // block)), "wrong sizes")
    nibbles = torch.stack([codes >> 4, codes & 15], 1).view(-1)[:size]
    return (
        (_levels()[nibbles.long()] * scales.repeat_interleave(block)[:size]).to(dtype).view(shape)
    )


def install():
    _library.define(
        "dequantize_4bit(Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape, "
        "ScalarType dtype) -> Tensor"
    )
    operator = torch.ops.bitsandbytes.dequantize_4bit.default
    _library.impl("dequantize_4bit", Kernel(operator, _dequantize), "CUDA")
    library = module_from_spec(ModuleSpec("bitsandbytes", None))
    library.nn = ModuleType("bitsandbytes.nn")  # PEFT looks here for quantised layers.
    sys.modules["bitsandbytes"] = library
