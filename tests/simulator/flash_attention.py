"""FlashAttention, with the rules of torch's flash_attn/flash_api.cpp.

Tensors are [batch, tokens, heads, width], or [tokens, heads, width] with cumulative lengths.
"""

import math

import torch

from tests.simulator import randomness
from tests.simulator.attention_math import Attention, Sentences, visible_keys
from tests.simulator.cards import CARD
from tests.simulator.kernels import check


class _Call:
    """The checked arguments that the forward and backward passes share."""

    def __init__(self, query, key, value, starts_q, starts_k, max_q, max_k, used_keys=None):
        _check_arguments(query, key, value, starts_q, starts_k, used_keys)
        self.packed = starts_q is not None
        self.queries = Sentences(self.batched(query), starts_q, max_q)
        self.keys = Sentences(self.batched(key), starts_k, max_k, used_keys)
        self._inputs = query, key, value

    def batched(self, tensor):
        return tensor[None] if self.packed else tensor

    def pad(self, sentences, tensor):
        return sentences.pad(self.batched(tensor))

    def like(self, model, sentences, padded):
        """Return a result with the type and, where that is dense, the layout of an input."""
        return torch.empty_like(model).copy_(sentences.unpad(padded).reshape(model.shape))

    def attention(self, p, rng_state, causal, scale, before, after):
        check(0 <= p < 1, "p_dropout must be less than 1")
        query, key, value = map(self.pad, (self.queries, self.keys, self.keys), self._inputs)
        before, after = (None if n is None or n < 0 else n for n in (before, after))
        visible = visible_keys(self.queries, self.keys, before, 0 if causal else after, True)
        dropout = 1.0
        if p:
            # It draws a byte for each weight, but scales by the exact probability.
            generator = randomness.replay(*rng_state.view(torch.int64).tolist())
            shape = (*query.shape[:3], key.shape[2])
            draws = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            dropout = (draws <= math.floor((1 - p) * 255)).float() / (1 - p)
        return Attention(query, key, value, visible, scale, dropout=dropout)


def _check_arguments(query, key, value, starts_q, starts_k, used_keys):
    check(CARD.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    check(
        query.dtype in (torch.float16, torch.bfloat16),
        "FlashAttention only support fp16 and bf16 data type",
    )
    check(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    check((starts_q is None) == (starts_k is None), "both cumulative lengths must be set, or none")
    dims = 4 if starts_q is None else 3
    check(query.dim() == key.dim() == dims, f"query and key must have {dims} dimensions")
    check(key.shape == value.shape, "key and value must have the same shape")
    check(query.shape[:-3] == key.shape[:-3], "query and key must have the same batch size")
    heads, width = query.shape[-2:]
    check(width == key.shape[-1], "query and key must have the same head size")
    check(width <= 256, "FlashAttention only supports head dimension at most 256")
    check(width % 8 == 0, "head_size must be a multiple of 8")
    check(heads % key.shape[-2] == 0, "Number of heads in key/value must divide those in query")
    for tensor in (query, key, value):
        check(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        steps = [step for n, step in zip(tensor.shape, tensor.stride()[:-1], strict=False) if n > 1]
        # torch does not check this. The kernel loads 16 bytes at a time.
        aligned = all(n % 8 == 0 for n in (tensor.storage_offset(), *steps))
        check(aligned, "CUDA error: misaligned address")
    if starts_q is not None:
        for lengths in (starts_q, starts_k, *([] if used_keys is None else [used_keys])):
            check(lengths.dtype == torch.int32, "cu_seqlens and seqused_k must have dtype int32")
            check(lengths.dim() == 1 and lengths.is_contiguous(), "cu_seqlens must be contiguous")
        check(len(starts_q) == len(starts_k), "cu_seqlens_k must have shape (batch_size + 1)")
    check(
        (len(query) if starts_q is None else len(starts_q) - 1) > 0, "batch size must be positive"
    )


def forward(
    query, key, value, starts_q, starts_k, max_q, max_k, p, causal, debug,
    *, scale=None, window_size_left=None, window_size_right=None, seqused_k=None, **others,
):  # fmt: skip
    if debug or any(other is not None for other in others.values()):
        raise NotImplementedError(f"the simulator has no debug mask, nor any of {list(others)}")
    call = _Call(query, key, value, starts_q, starts_k, max_q, max_k, seqused_k)
    seed, offset = randomness.advance() if p else (0, 0)
    rng_state = torch.tensor([seed, offset], dtype=torch.uint64)
    attention = call.attention(p, rng_state, causal, scale, window_size_left, window_size_right)
    output, logsumexp = attention.forward()
    logsumexp = logsumexp.masked_fill(logsumexp == -torch.inf, torch.inf)
    if call.packed:
        logsumexp = call.queries.unpad(logsumexp)[0].T  # [heads, tokens]
    unused = torch.empty((), dtype=torch.uint64)
    output = call.like(query, call.queries, output)
    return output, logsumexp.contiguous(), rng_state, unused, query.new_empty(0)


def backward(
    grad_output, query, key, value, output, logsumexp, starts_q, starts_k, max_q, max_k, p, causal,
    rng_state, unused, *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    call = _Call(query, key, value, starts_q, starts_k, max_q, max_k)
    for tensor in (grad_output, output):
        check(tensor.dtype == query.dtype, "query, out and dout must have the same dtype")
        check(tensor.shape == query.shape, "query, out and dout must have the same shape")
    check(logsumexp.dtype == torch.float32, "softmax_lse must have dtype float32")
    check(logsumexp.is_contiguous(), "the kernel reads softmax_lse as if it were contiguous")
    if call.packed:
        logsumexp = call.pad(call.queries, logsumexp.T)
    attention = call.attention(p, rng_state, causal, scale, window_size_left, window_size_right)
    padded = (call.pad(call.queries, tensor) for tensor in (grad_output, output))
    grads = attention.backward(*padded, logsumexp)
    return tuple(map(call.like, (query, key, value), (call.queries, call.keys, call.keys), grads))


def _swap(*tensors):
    """Exchange heads and tokens, which `scaled_dot_product_attention` has the other way round."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def sdpa_forward(query, key, value, p=0.0, causal=False, debug=False, *, scale=None):
    lengths = None, None, query.shape[2], key.shape[2]
    inputs = _swap(query, key, value)
    output, logsumexp, *rest = forward(*inputs, *lengths, p, causal, debug, scale=scale)
    return *_swap(output), logsumexp, *lengths, *rest


def sdpa_backward(grad_output, query, key, value, output, *rest, scale=None):
    grads = backward(*_swap(grad_output, query, key, value, output), *rest, scale=scale)
    return tuple(_swap(*grads))


BODIES = {
    "_flash_attention_forward": forward,
    "_flash_attention_backward": backward,
    "_scaled_dot_product_flash_attention": sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": sdpa_backward,
}
