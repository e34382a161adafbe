"""Scaled dot-product attention over packed sentences. No form keeps long sentences' scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import attention as kernel
from pipetrain.operators.dispatch import FastFunction, Operator
from pipetrain.operators.dropouts import DropoutMask
from pipetrain.operators.packing import Packed

SHORT_SENTENCE = 128
"""Up to so many keys, a query's scores take no more memory than its other activations."""
_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}


class AttentionOptions(NamedTuple):
    """All of an attention call but its differentiable tensors."""

    queries: Packed
    keys: Packed
    heads: int
    key_heads: int
    """With fewer than `heads`, each key head serves a group of query heads."""
    head_dim: int
    scale: float
    causal: bool = False
    """With more keys than queries, a sentence's last query is at the position of its last key."""
    dropout: DropoutMask | None = None
    window: int = 0
    """If not 0, a causal query sees only so many keys, of which its own is the last."""
    soft_cap: float = 0.0
    """If not 0, the scaled products become `soft_cap * tanh(product / soft_cap)`."""

    @property
    def has_earlier_keys(self) -> bool:
        """Whether attention is causal, and some sentence has keys before its first query."""
        return self.causal and self.keys.tokens.shape != self.queries.tokens.shape

    @property
    def has_window(self) -> bool:
        """Whether the window is short enough to hide a key."""
        return self.causal and 0 < self.window < self.keys.max_length

    def needs_square_mask(self, bias: Tensor | None) -> bool:
        """Return whether a fused kernel needs to be given a number for each query and key."""
        if bias is not None or self.has_earlier_keys or self.has_window:
            return True
        return self.causal and self.keys.masked is not None


@Operator
def attention(qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Return `dropout(softmax(scale * query @ key.T + bias)) @ value` for each sentence and head.

    `qkv` is (query, key, value), each [tokens, its heads * head_dim]. Those that one product gives
    may stay side by side, as (query, key_value) or (query_key_value,). For at most T queries and S
    keys, `bias` is [heads, T + S - 1], and query i and key j take its column i - j + S - 1.
    """
    query, key, value = padded_heads(qkv, options)
    query = query * options.scale  # Before the product, which may otherwise overflow in float16.
    if options.keys.max_length <= SHORT_SENTENCE:
        return unpad_heads(_attend(query, key, value, bias, options, 0), options)
    return unpad_heads(_BlockwiseAttention.apply(options, query, key, value, bias), options)


class _BlockwiseAttention(torch.autograd.Function):
    """`_attend` for a block of queries at a time. The backward pass computes the scores again.

    Nothing that a block allocates outlives it. With torch's `checkpoint`, each block's output and
    graph would lodge in the freed scores, and the CPU's heap would grow as if all were kept.
    """

    @staticmethod
    def forward(ctx: Any, options: AttentionOptions, *inputs: Any) -> Tensor:
        query, key, value, bias = inputs
        ctx.save_for_backward(*inputs)
        ctx.options, output = options, torch.empty_like(query)
        for rows in _query_blocks(query, options):
            output[:, :, rows] = _attend(query[:, :, rows], key, value, bias, options, rows.start)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        # The gradients of the keys, the values and the bias are sums over the blocks.
        dtype = torch.promote_types(query.dtype, torch.float32)
        key, value = (x.detach().to(dtype).requires_grad_() for x in (key, value))
        bias = None if bias is None else bias.detach().to(dtype).requires_grad_()
        for rows in _query_blocks(query, ctx.options):
            block = query[:, :, rows].detach().requires_grad_()
            with torch.enable_grad():
                key_value = key.to(query.dtype), value.to(query.dtype)
                output = _attend(block, *key_value, bias, ctx.options, rows.start)
            output.backward(grad_output[:, :, rows])
            grad_query[:, :, rows] = block.grad
        return None, grad_query, key.grad, value.grad, None if bias is None else bias.grad


def _query_blocks(query: Tensor, options: AttentionOptions) -> list[slice]:
    """Return the blocks of positions whose scores are computed together."""
    sentences, heads, length, _ = query.shape
    at_once = _SCORES_AT_ONCE["cpu" if query.is_cpu else "cuda"]
    rows = max(16, at_once // (sentences * heads * options.keys.max_length))
    return [slice(first, first + rows) for first in range(0, length, rows)]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    options: AttentionOptions,
    first_row: int,
) -> Tensor:
    """Attend with scaled queries from position `first_row` on. All are [B, heads, T or S, d]."""
    scores = query @ key.mT
    if options.soft_cap:
        scores = torch.tanh(scores / options.soft_cap) * options.soft_cap
    if (mask := additive_mask(query, bias, options, first_row)) is not None:
        scores = scores + mask
    weights = scores.softmax(-1).to(value.dtype)
    if (dropout := options.dropout) is None:
        return weights @ value
    kept = weights * dropout.draw(weights, first_row, options.queries.max_length)
    return kept @ value * dropout.scale


def additive_mask(
    query: Tensor, bias: Tensor | None, options: AttentionOptions, first_row: int = 0
) -> Tensor | None:
    """Return what is added to these queries' scores: the bias, and -inf for keys out of sight."""
    rows, columns, visible = query.shape[2], options.keys.max_length, options.keys.key_mask
    if options.causal:
        earlier = _causal_mask(options, first_row, rows, query.device)
        visible = earlier if visible is None else earlier & visible
    if bias is not None:
        diagonals = bias[None, :, first_row : first_row + rows + columns - 1].to(query.dtype)
        bias = diagonals.unfold(2, columns, 1).flip(3)
    if visible is None:
        return bias
    return torch.where(visible, query.new_zeros(()) if bias is None else bias, -torch.inf)


def _causal_mask(
    options: AttentionOptions, first_row: int, rows: int, device: torch.device
) -> Tensor:
    """Return which keys these queries see by their positions, as [T, S] or [B, 1, T, S]."""
    queries, keys = options.queries, options.keys
    if not (options.has_earlier_keys or options.has_window):
        return torch.ones(rows, keys.max_length, dtype=torch.bool, device=device).tril(first_row)
    positions = torch.arange(first_row, first_row + rows, device=device)
    # Padding sees what the last query does. With nothing in sight, its softmax would be NaN.
    from_end = (positions - queries.lengths[:, None]).clamp(max=-1)
    own_key = (keys.lengths[:, None] + from_end)[:, None, :, None]
    columns = torch.arange(keys.max_length, device=device)
    if options.has_window:
        return (columns <= own_key) & (columns > own_key - options.window)
    return columns <= own_key


def padded_heads(qkv: Sequence[Tensor], options: AttentionOptions) -> Sequence[Tensor]:
    """Return the queries, keys and values as [B, heads, T or S, d], with keys for every head."""
    layouts = [options.queries, options.keys, options.keys][: len(qkv)]
    padded = [
        layout.pad(x).unflatten(2, (-1, options.head_dim)).transpose(1, 2)
        for layout, x in zip(layouts, qkv, strict=True)
    ]
    padded = split_heads(padded, options)
    if (group := options.heads // options.key_heads) > 1:
        padded[1:] = [x.repeat_interleave(group, 1) for x in padded[1:]]
    return padded


def split_heads(qkv: list[Tensor], options: AttentionOptions) -> list[Tensor]:
    """Return three tensors, from up to three whose second axis runs over the heads."""
    if len(qkv) == 3:
        return qkv
    sizes = [options.heads, options.key_heads, options.key_heads]
    return [*qkv[:-1], *qkv[-1].split_with_sizes(sizes[len(qkv) - 1 :], 1)]


def unpad_heads(padded: Tensor, options: AttentionOptions) -> Tensor:
    """Convert [B, heads, T, d] to [tokens, heads * d]."""
    return options.queries.unpad(padded.transpose(1, 2).flatten(2))


def sdpa_attention(qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Compute attention without dropout by torch's fused operator."""
    query, key, value = padded_heads(qkv, options)
    # Padding comes last, so being causal already hides it from every real token.
    is_causal = options.causal and not options.needs_square_mask(bias)
    mask = None if is_causal else additive_mask(query, bias, options)
    if query.is_meta and not (mask is not None and mask.requires_grad):
        # For a memory estimate, torch would keep the scores, which no real device does.
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output = flash(query, key, value, is_causal=is_causal, attn_mask=mask)[0]
    else:
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=options.scale
        )
    return unpad_heads(output, options)


def kernel_attention(
    qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Compute attention by the CPU kernel, with no padding."""
    return _KernelAttention.run(options, bias, *qkv)


class _KernelAttention(FastFunction):
    @staticmethod
    def forward(ctx: Any, options: AttentionOptions, bias: Tensor | None, *qkv: Tensor) -> Tensor:
        queries, keys, heads, key_heads, ctx.head_dim, scale, causal, dropout, window, soft_cap = (
            options
        )
        assert (qkv[0].shape[0], qkv[-1].shape[0]) == (queries.tokens.numel(), keys.tokens.numel())
        assert not causal or keys.max_length >= queries.max_length
        seed, threshold = dropout or (None, None)
        ctx.layout = layout = kernel.Layout(
            *(queries.starts, queries.lengths, queries.max_length),
            *(keys.starts, keys.lengths, keys.max_length, keys.masked, keys.lengths.numel()),
            *(heads, key_heads, float(scale), causal, seed, threshold),
            *(window if options.has_window else None, float(soft_cap) or None),
        )
        ctx.save_for_backward(bias, *qkv)
        return kernel.forward(qkv, bias, layout, ctx.head_dim)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (bias, *qkv), needs_grad_bias = ctx.saved_tensors, ctx.needs_input_grad[1]
        grad_qkv, grad_bias = kernel.backward(
            grad_output, qkv, bias, ctx.layout, ctx.head_dim, needs_grad_bias
        )
        return None, grad_bias, *grad_qkv
