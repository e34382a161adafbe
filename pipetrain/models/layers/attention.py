"""Attention: the only place where packed tokens are padded."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.models.layers.caches import History, Memory
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear, drawn
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.positions import relative_buckets
from pipetrain.models.pairs import Packed
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step

_GAIN = 0.5**0.5
_SMALL = 64  # Up to this length and head width, plain products train faster on a CPU.
_VECTOR = 16  # Floats in a CPU's widest register.


def _softmax(scores: Tensor) -> Tensor:
    length = scores.shape[-1]
    if length >= _VECTOR or not scores.is_cpu:
        return scores.softmax(-1)
    # torch is several times slower on rows that do not fill a register.
    return F.pad(scores, (0, _VECTOR - length), value=-torch.inf).softmax(-1)[..., :length]


class _Attention(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.heads, self.head_width = stack.heads, stack.head_width
        self.inner = stack.heads * stack.head_width
        self.scale = stack.head_width**-0.5 if stack.scaled_scores else 1.0
        self.out = Linear(stack, self.inner, stack.width, ("out",), gain=1, zero_bias=True)
        self.dropout = Dropout(stack.attention_dropout)

    def _split(self, padded: Tensor) -> list[Tensor]:
        """[B, T, n * d] to n times [B, heads, T, d / heads]."""
        parts = padded.unflatten(2, (-1, self.heads, self.head_width))
        return [part.transpose(1, 2) for part in parts.unbind(2)]

    def _attend(
        self,
        context: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """Returns [B, T, heads, d / heads]. `mask` is true for keys that count, or is added."""
        # The fused kernel's dropout takes no generator, so it could not be recomputed.
        small = self.training and query.is_cpu and max(key.shape[2:]) <= _SMALL
        if not small and not self.dropout.active:
            mixed = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=causal, scale=self.scale
            )
            return mixed.transpose(1, 2)
        scale = self.scale
        if query.dtype == torch.float16:  # The unscaled product may be past its range.
            query, scale = query * scale, 1.0
        # Left to the product, the keys would be copied while transposed, which is slower.
        scores = query @ key.contiguous().mT
        if causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
        if mask is None:
            scores = scores.mul_(scale)
        else:
            added = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf)
            scores = added.add(scores, alpha=scale)
        weights = self.dropout(context, _softmax(scores).to(value.dtype))
        return (weights @ value).transpose(1, 2)


class SelfAttention(_Attention):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.qkv = Linear(stack, stack.width, self.inner, ("q", "k", "v"), _GAIN)
        self._stack, relative = stack, stack.positions == "relative"
        self.relative = drawn(Tensor.zero_, stack.buckets, stack.heads) if relative else None

    def forward(self, context: Context, x: Tensor, layout: Packed) -> Tensor:
        query, key, value = self._split(layout.pad(self.qkv(context, x)))
        # Padding comes last, so the causal mask already hides it from every real token.
        causal = self._stack.is_decoder
        mask = None if causal else layout.mask
        if layout.hidden is not None:
            earlier = x.new_ones(layout.width, layout.width, dtype=torch.bool).tril_()
            seen = ~layout.hidden[layout.rows].view(-1, 1, 1, layout.width)
            mask, causal = earlier & seen, False
        if self.relative is not None:
            places = torch.arange(layout.width, device=x.device)
            distances = places - places[:, None]
            mask, causal = self._biased(distances, distances <= 0 if causal else mask), False
        return self.out(
            context, layout.unpad(self._attend(context, query, key, value, mask, causal))
        )

    def step(self, context: Context, x: Tensor, history: History) -> Tensor:
        """For the newest token of each hypothesis; x is [B * K, d]."""
        step: Step = context.data
        qkv = self.qkv(context, x).view(len(step.ancestors), -1, 3, self.heads, self.head_width)
        qkv = qkv.permute(0, 2, 3, 1, 4)
        key, value = history.extend(qkv[:, 1:], step).unbind(1)
        mask = step.ancestors[:, None] if qkv.shape[3] > 1 else None
        if self.relative is not None:
            mask = self._biased(step.positions[None] - step.position, mask)
        mixed = self._attend(context, qkv[:, 0], key, value, mask)
        return self.out(context, mixed.reshape(len(x), -1))

    def _biased(self, distances: Tensor, mask: Tensor | None) -> Tensor:
        """What relative positions add to the scores, from [queries, keys]."""
        assert self.relative is not None
        buckets = relative_buckets(self._stack, distances)
        bias = self.relative.T.index_select(1, buckets.flatten()).view(1, -1, *buckets.shape)
        return bias if mask is None else torch.where(mask, bias, -torch.inf)


class CrossAttention(_Attention):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        gain = _GAIN if stack.width == stack.source_width else 1
        self.query = Linear(stack, stack.width, self.inner, ("q",), gain)
        self.key_value = Linear(stack, stack.source_width, self.inner, ("k", "v"), gain)

    def read(self, context: Context, encoded: Tensor, source: Packed) -> Memory:
        key, value = self._split(source.pad(self.key_value(context, encoded)))
        return Memory(key, value, source.mask)

    def forward(self, context: Context, x: Tensor, memory: Memory, layout: Packed) -> Tensor:
        return self.out(
            context, layout.unpad(self._mix(context, layout.pad(self.query(context, x)), memory))
        )

    def step(self, context: Context, x: Tensor, memory: Memory) -> Tensor:
        """A sentence's hypotheses stand where its positions do in training; x is [B * K, d]."""
        memory.follow(context.data)
        queries = self.query(context, x).view(len(memory.key), -1, self.inner)
        return self.out(context, self._mix(context, queries, memory).reshape(len(x), -1))

    def _mix(self, context: Context, queries: Tensor, memory: Memory) -> Tensor:
        query = queries.unflatten(2, (self.heads, self.head_width)).transpose(1, 2)
        return self._attend(context, query, memory.key, memory.value, memory.mask)
