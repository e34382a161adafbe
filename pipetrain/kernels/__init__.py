"""Fused kernels for CPUs. Each does in one pass over memory what takes torch several operators.

A kernel is a Python function in the small vector language of `language.py`. LLVM compiles it for
this processor when it is first called, so installing needs no compiler. GPUs, other precisions and
a process that may not compile take torch's operators, with which the tests compare the kernels.
"""

import torch
from torch import Tensor

from pipetrain.runtime.jit import can_compile

PRECISIONS = {torch.float32, torch.bfloat16}
"""What a kernel reads and writes. It always computes in float32."""


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in PRECISIONS and can_compile()
