"""Puts the simulator's parts in place, right after torch is imported."""

import torch

from tests.simulator import (
    attention_choice,
    cuda_api,
    efficient_attention,
    flash_attention,
    foreach,
    fused,
    kernels,
    nccl,
    nf4,
    products,
    recurrent,
)

# Its kernels are registered for as long as it lives.
_library = torch.library.Library("aten", "IMPL")


def install():
    cuda_api.install()
    attention_choice.install(_library)
    foreach.install(_library)
    bodies = {}
    for module in (efficient_attention, flash_attention, fused, products, recurrent):
        bodies |= module.BODIES
    kernels.install(_library, bodies)
    nccl.install()
    nf4.install()
