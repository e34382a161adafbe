"""Attention: the only place where packed tokens are padded."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.models.layers.caches import History, Memory
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear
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
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.out = Linear(width, width, gain=1, zero_bias=True)
        self.dropout = Dropout(dropout)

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
        """Returns [B, T, heads, d / heads]."""
        # The fused kernel's dropout takes no generator, so it could not be recomputed.
        small = self.training and query.is_cpu and max(key.shape[2:]) <= _SMALL
        if not small and not self.dropout.active:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
            return mixed.transpose(1, 2)
        # Left to the product, the keys would be copied while transposed, which is slower.
        scores, scale = query @ key.contiguous().mT, self.head_width**-0.5
        if causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
        if mask is None:
            scores = scores.mul_(scale)
        else:
            scores = torch.where(mask, 0, -torch.inf).add(scores, alpha=scale)
        weights = self.dropout(context, _softmax(scores).to(value.dtype))
        return (weights @ value).transpose(1, 2)


class SelfAttention(_Attention):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__(width, heads, dropout)
        self.qkv = Linear(width, width, parts=3, gain=_GAIN)
        self.causal = causal

    def forward(self, context: Context, x: Tensor, layout: Packed) -> Tensor:
        query, key, value = self._split(layout.pad(self.qkv(context, x)))
        # Padding comes last, so the causal mask already hides it from every real token.
        mask = None if self.causal else layout.mask
        mixed = self._attend(context, query, key, value, mask, self.causal)
        return self.out(context, layout.unpad(mixed))

    def step(self, context: Context, x: Tensor, history: History) -> Tensor:
        """For the newest token of each hypothesis; x is [B * K, d]."""
        step: Step = context.data
        qkv = self.qkv(context, x).view(len(step.ancestors), -1, 3, self.heads, self.head_width)
        qkv = qkv.permute(0, 2, 3, 1, 4)
        key, value = history.extend(qkv[:, 1:], step).unbind(1)
        mask = step.ancestors[:, None] if qkv.shape[3] > 1 else None
        return self.out(
            context, self._attend(context, qkv[:, 0], key, value, mask).reshape(x.shape)
        )


class CrossAttention(_Attention):
    def __init__(self, width: int, source_width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        gain = _GAIN if width == source_width else 1
        self.query = Linear(width, width, gain=gain)
        self.key_value = Linear(source_width, width, parts=2, gain=gain)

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
        queries = self.query(context, x).view(len(memory.key), -1, x.shape[1])
        return self.out(context, self._mix(context, queries, memory).reshape(x.shape))

    def _mix(self, context: Context, queries: Tensor, memory: Memory) -> Tensor:
        query = queries.unflatten(2, (self.heads, self.head_width)).transpose(1, 2)
        return self._attend(context, query, memory.key, memory.value, memory.mask)
