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
    products,
)

# Its kernels are registered for as long as it lives.
_library = torch.library.Library("aten", "IMPL")


def install():
    cuda_api.install()
    attention_choice.install(_library)
    foreach.install(_library)
    bodies = efficient_attention.BODIES | flash_attention.BODIES | fused.BODIES | products.BODIES
    kernels.install(_library, bodies)
    nccl.install()
