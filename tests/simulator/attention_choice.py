"""Which kernel `scaled_dot_product_attention` takes, by the rules of torch's sdp_utils.cpp."""

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from tests.simulator import efficient_attention
from tests.simulator.cards import CARD
from tests.simulator.kernels import check, register


def can_use_flash(params, debug=False):
    query, key, value = params.query, params.key, params.value
    if not (cuda.flash_sdp_enabled() and _suits_a_fused_kernel(params)):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    return (
        CARD.capability >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and params.attn_mask is None
        and query.shape[3] == value.shape[3] <= 256
        and (heads % key_heads == 0 if params.enable_gqa else heads == key_heads)
        and not (params.is_causal and query.shape[2] != key.shape[2])
    )


def can_use_efficient(params, debug=False):
    query, key, value, mask = params.query, params.key, params.value, params.attn_mask
    if not (cuda.mem_efficient_sdp_enabled() and _suits_a_fused_kernel(params)):
        return False
    alignment = efficient_attention.alignment(query.dtype)
    return (
        query.dtype in efficient_attention.supported_types()
        and query.shape[1] == key.shape[1]
        and query.shape[3] % alignment == value.shape[3] % alignment == 0
        and (mask is None or mask.stride(-1) == 1)
    )


def _suits_a_fused_kernel(params):
    query, key, value = tensors = params.query, params.key, params.value
    return (
        all(t.is_cuda and t.dim() == 4 and t.shape[2] > 0 and t.stride(3) == 1 for t in tensors)
        and query.dtype == key.dtype == value.dtype
        and len(query) == len(key)
        and key.shape[:2] == value.shape[:2]
        and query.shape[3] == key.shape[3]
    )


def _choose(query, key, value, mask=None, p=0.0, causal=False, *, scale=None, enable_gqa=False):
    params = cuda.SDPAParams(query, key, value, mask, p, causal, enable_gqa)
    if can_use_flash(params):
        return SDPBackend.FLASH_ATTENTION.value
    if can_use_efficient(params):
        return SDPBackend.EFFICIENT_ATTENTION.value
    check(cuda.math_sdp_enabled(), "No available kernel. Aborting execution.")
    return SDPBackend.MATH.value


def install(library):
    register(library, "_fused_sdp_choice", lambda operator: _choose)
    torch._C._is_flash_attention_available = lambda: True
    torch._C._can_use_flash_attention = can_use_flash
    torch._C._can_use_mem_efficient_attention = can_use_efficient
    torch._C._can_use_cudnn_attention = lambda params, debug=False: False
