"""Attention on GPUs, by the kernels under torch's `scaled_dot_product_attention`.

They are called directly, since torch's front ends take no packed tokens together with dropout.
Autograd knows their backward passes, which draw the dropout mask again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from pipetrain.operators.attentions import (
    AttentionOptions,
    additive_mask,
    padded_heads,
    split_heads,
    unpad_heads,
)
from pipetrain.operators.dispatch import ALIGNMENT, FastFunction
from pipetrain.operators.dropouts import seed_device_generator

aten = torch.ops.aten

_CAUSAL_FROM_THE_END = 2  # A `custom_mask_type` of the memory-efficient kernel.
_masks = WeakIdKeyDictionary()
"""The last mask made of each bias or, without one, of each `Packed`. All layers share it."""


def flash_attention(qkv: Sequence[Tensor], _: None, options: AttentionOptions) -> Tensor:
    """Compute attention on packed tokens by FlashAttention-2 (Dao, 2023)."""
    queries, keys = options.queries, options.keys
    heads = split_heads([x.unflatten(1, (-1, options.head_dim)) for x in qkv], options)
    layout = queries.offsets, keys.offsets, queries.max_length, keys.max_length
    window = {}
    if options.has_window:
        window = {"window_size_left": options.window - 1, "window_size_right": 0}
    with seed_device_generator(options.dropout, qkv[0].device) as rate:
        output = aten._flash_attention_forward.default(
            *heads, *layout, rate, options.causal, False, scale=options.scale, **window
        )[0]
    return output.flatten(1)


def packed_efficient_attention(qkv: Sequence[Tensor], _: None, options: AttentionOptions) -> Tensor:
    """Compute attention on packed tokens by the memory-efficient kernel, which also takes fp32.

    On packed tokens its backward pass refuses a bias, and may draw another dropout mask. Autograd
    does not tell that pass of a window.
    """
    queries, keys = options.queries, options.keys
    heads = split_heads([x.unflatten(1, (-1, options.head_dim)) for x in qkv], options)
    if (group := options.heads // options.key_heads) > 1:
        heads[1:] = [
            x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2).contiguous() for x in heads[1:]
        ]
    output = aten._efficient_attention_forward.default(
        *(x[None] for x in heads),
        None,
        *(queries.offsets, keys.offsets, queries.max_length, keys.max_length),
        0.0,
        _CAUSAL_FROM_THE_END if options.has_earlier_keys else int(options.causal),
        torch.is_grad_enabled(),
        scale=options.scale,
    )[0]
    return output.flatten(2).squeeze(0)


def padded_efficient_attention(
    qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Compute attention with dropout and a bias by the memory-efficient kernel."""
    query, key, value = padded_heads(qkv, options)
    # With a bias, the mask hides later keys: the kernel would not write their bias's gradient.
    is_causal = options.causal and not options.needs_square_mask(bias)
    mask = None if is_causal else _shared_mask(query, bias, options)
    if mask is not None:
        mask = mask.expand(*query.shape[:3], -1)
        if bias is not None and bias.requires_grad:
            mask = _BiasInMask.run(bias, mask)
    with seed_device_generator(options.dropout, query.device) as rate:
        output = aten._scaled_dot_product_efficient_attention.default(
            query, key, value, mask, torch.is_grad_enabled(), rate, is_causal, scale=options.scale
        )[0]
    return unpad_heads(output, options)


def _shared_mask(query: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor | None:
    """Return `additive_mask` with aligned rows. Only the first layer that asks for it makes it."""
    owner = options.keys if bias is None else bias
    window = options.window if options.has_window else 0
    purpose = options.causal, window, query.dtype, None if bias is None else bias._version
    made_for, queries, keys, mask = _masks.get(owner, (None, None, None, None))
    is_same_layout = queries is options.queries.lengths and keys is options.keys.lengths
    if made_for != purpose or not is_same_layout:
        with torch.no_grad():
            mask = additive_mask(query, bias, options)
            if mask is not None:
                columns = options.keys.max_length
                mask = F.pad(mask, (0, -columns % ALIGNMENT)).contiguous()[..., :columns]
        _masks[owner] = purpose, options.queries.lengths, options.keys.lengths, mask
    return mask


class _BiasInMask(FastFunction):
    """Tells autograd that the diagonals of a mask, [B, heads, T, S], hold a bias."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, mask: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = bias.shape, bias.dtype
        return mask.detach()

    @staticmethod
    def backward(ctx: Any, grad_mask: Tensor) -> tuple[Tensor, None]:
        grad_square = grad_mask.sum(0, dtype=ctx.dtype).flip(2)
        return aten.unfold_backward(grad_square, ctx.shape, 1, grad_square.shape[2], 1), None
