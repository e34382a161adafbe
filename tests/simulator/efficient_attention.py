"""Memory-efficient attention, with the rules of torch's attention.cu and attention_backward.cu.

Tensors are [batch, tokens, heads, width], with a batch of one if cumulative lengths are given. Two
traps of the real kernels are kept, and marked below.
"""

import torch
from torch.nn import functional as F

from tests.simulator import randomness
from tests.simulator.attention_math import Attention, Sentences, visible_keys
from tests.simulator.cards import CARD
from tests.simulator.kernels import HostTensor, check

NO_MASK, CAUSAL_FROM_TOP_LEFT, CAUSAL_FROM_BOTTOM_RIGHT = range(3)
_BLOCK = 64


def supported_types():
    return (torch.float32, torch.float16, *[torch.bfloat16] * (CARD.capability >= (8, 0)))


def alignment(dtype):
    """Return the number of elements that strides and addresses must be multiples of."""
    has_tensor_cores = CARD.capability >= ((7, 0) if dtype.itemsize == 2 else (8, 0))
    return 16 // dtype.itemsize if has_tensor_cores else 1


def _check_arguments(query, key, value, bias, starts_q, starts_k, mask_type):
    check(query.dim() == key.dim() == value.dim() == 4, "query, key and value must be 4-D")
    check(query.dtype in supported_types(), "cutlassF: no kernel found to launch!")
    check(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    check(key.shape[:3] == value.shape[:3], "key and value must have the same tokens and heads")
    check(
        (len(query), *query.shape[2:]) == (len(key), *key.shape[2:]),
        "query and key must have the same batch size, number of heads and head size",
    )
    check(mask_type in range(3), "invalid value for `custom_mask_type`")
    check((starts_q is None) == (starts_k is None), "both cumulative lengths must be set, or none")
    if starts_q is not None:
        check(len(query) == 1, "cu_seqlen only supports batch_size=1")
        check(starts_q.shape == starts_k.shape, "both cumulative lengths must have the same size")
        for starts in (starts_q, starts_k):
            check(starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
            check(starts.dim() == 1 and starts.is_contiguous(), "cu_seqlens must be contiguous")

    tensors = {"query": query, "key": key, "value": value}
    if bias is not None:
        check(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        shape = (len(query), query.shape[2], query.shape[1], key.shape[1])
        check(bias.shape == shape, f"attn_bias: wrong shape, expected {shape}")
        tensors["attn_bias"] = bias
    for name, tensor in tensors.items():
        check(tensor.stride(3) == 1, f"{name}: last dimension must be contiguous")
        steps = [tensor.stride(dim) for dim in range(3) if tensor.shape[dim] > 1]
        if tensor is not bias:
            steps += tensor.stride()[1:3]
        aligned = all(n % alignment(query.dtype) == 0 for n in (tensor.storage_offset(), *steps))
        check(aligned, f"{name} is not correctly aligned: its strides are {tensor.stride()}")


def _attention(queries, keys, query, key, value, bias, mask_type, window, scale):
    check(not window or mask_type != NO_MASK, "custom_mask_type not supported")
    before, after = window - 1 if window else None, None if mask_type == NO_MASK else 0
    visible = visible_keys(queries, keys, before, after, mask_type == CAUSAL_FROM_BOTTOM_RIGHT)
    if bias is not None:
        # With cumulative lengths too, sentence n's bias starts n batch strides in.
        shape = (len(visible), query.shape[2], queries.longest, keys.longest)
        bias = bias.as_strided(shape, bias.stride())
    return Attention(queries.pad(query), keys.pad(key), keys.pad(value), visible, scale, bias)


def _dropout(attention, p, seed, offset):
    shape = (*attention.query.shape[:3], attention.key.shape[2])
    draws = torch.rand(shape, generator=randomness.replay(seed, offset), dtype=torch.float32)
    return (draws > p).float() / (1 - p)


def forward(
    query, key, value, bias, starts_q, starts_k, max_q, max_k, p, mask_type, with_logsumexp=False,
    *, scale=None, seqlen_k=None, window_size=None,
):  # fmt: skip
    _check_arguments(query, key, value, bias, starts_q, starts_k, mask_type)
    packed = starts_q is not None
    check(not packed or max_q is not None, "max_seqlen_q is required with cu_seqlens_q")
    queries, keys = Sentences(query, starts_q, max_q), Sentences(key, starts_k, None, seqlen_k)
    max_q = max_q if packed else queries.longest
    if max_k is None:
        max_k = 0 if packed else keys.longest

    attention = _attention(queries, keys, query, key, value, bias, mask_type, window_size, scale)
    seed, offset = randomness.advance() if p else (0, 0)
    if p:
        attention.dropout = _dropout(attention, p, seed, offset)
        if packed:
            # A trap. A head's random numbers start at a multiple of the number of keys, which this
            # pass takes to be 0, and the backward pass does not. So their masks differ.
            attention.dropout = attention.dropout[:1, :1]
    output, logsumexp = attention.forward()

    room = -(-max_q // 32) * 32 if with_logsumexp else 0
    logsumexp = F.pad(logsumexp, (0, room - queries.longest), value=torch.inf)
    state = torch.tensor([seed, offset], dtype=torch.uint64).view(torch.int64)
    seed, offset = (HostTensor(number.clone()) for number in state)
    return _dense(queries.unpad(output), query.dtype), logsumexp, seed, offset, max_q, max_k


def backward(
    grad_output, query, key, value, bias, output, starts_q, starts_k, max_q, max_k, logsumexp, p,
    seed, offset, mask_type, bias_requires_grad,
    *, scale=None, num_splits_key=None, window_size=None, shared_storage_dqdkdv=False,
):  # fmt: skip
    if grad_output is None:
        return None, None, None, None
    _check_arguments(query, key, value, bias, starts_q, starts_k, mask_type)
    for tensor in (grad_output, output):
        check(tensor.dtype == query.dtype, "query, out and grad_out must have the same dtype")
        check(tensor.shape == (*query.shape[:3], value.shape[3]), "out or grad_out: wrong shape")
    check(output[:1].is_contiguous(), "the kernel reads out as if it were contiguous")
    if starts_q is not None:
        check(bias is None, "cu seqlen + bias not supported")
        check(0 < max_q <= query.shape[1], f"Invalid max_seqlen_q:{max_q}")
        check(0 < max_k <= key.shape[1], f"Invalid max_seqlen_k:{max_k}")
    queries, keys = Sentences(query, starts_q, max_q), Sentences(key, starts_k, max_k)
    check(logsumexp.shape[2] >= queries.longest, "the forward pass did not compute logsumexp")

    attention = _attention(queries, keys, query, key, value, bias, mask_type, window_size, scale)
    if p:
        attention.dropout = _dropout(attention, p, int(seed), int(offset))
    *grads, grad_scores = attention.backward(
        queries.pad(grad_output), queries.pad(output), logsumexp[:, :, : queries.longest]
    )
    grads = [
        _dense(sentences.unpad(grad), query.dtype)
        for sentences, grad in zip((queries, keys, keys), grads, strict=True)
    ]
    if shared_storage_dqdkdv:
        check(query.shape == key.shape, "`shared_storage_dqdkdv` needs equal shapes")
        grads = torch.stack(grads, 2).unbind(2)
    return *grads, _bias_gradient(grad_scores, bias, mask_type) if bias_requires_grad else None


def _bias_gradient(grad_scores, bias, mask_type):
    check(bias is not None, "bias_requires_grad is true but no bias was provided")
    rows, columns = bias.shape[2:]
    if mask_type != NO_MASK:
        # A trap. The kernel skips the blocks that are wholly masked, and leaves them unwritten.
        shift = columns - rows if mask_type == CAUSAL_FROM_BOTTOM_RIGHT else 0
        first_row = (torch.arange(columns) // _BLOCK * _BLOCK - shift) // _BLOCK * _BLOCK
        grad_scores = grad_scores.masked_fill(torch.arange(rows)[:, None] < first_row, torch.nan)
    return F.pad(grad_scores.to(bias.dtype), (0, -columns % 16))[..., :columns]


def _dense(tensor, dtype):
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor)


def _swap(*tensors):
    """Exchange heads and tokens, which `scaled_dot_product_attention` has the other way round."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def sdpa_forward(query, key, value, bias, with_logsumexp, p=0.0, causal=False, *, scale=None):
    inputs, lengths = _swap(query, key, value), [None] * 4
    output, *rest = forward(*inputs, bias, *lengths, p, int(causal), with_logsumexp, scale=scale)
    return *_swap(output), *rest[:3]


def sdpa_backward(
    grad_output, query, key, value, bias, output, logsumexp, seed, offset, p, wanted, causal=False,
    *, scale=None,
):  # fmt: skip
    lengths = None, None, query.shape[2], key.shape[2]
    *grads, grad_bias = backward(
        *(*_swap(grad_output, query, key, value), bias, *_swap(output), *lengths),
        *(logsumexp, p, seed, offset, int(causal), wanted[3]),
        scale=scale,
    )
    return *_swap(*grads), grad_bias


BODIES = {
    "_efficient_attention_forward": forward,
    "_efficient_attention_backward": backward,
    "_scaled_dot_product_efficient_attention": sdpa_forward,
    "_scaled_dot_product_efficient_attention_backward": sdpa_backward,
}
