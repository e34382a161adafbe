"""Multi-head self-attention and cross-attention, on packed tokens."""

import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.init import init_parameter
from pipetrain.models.layers.kv_cache import CrossAttentionCache, SelfAttentionCache
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.positions import relative_buckets
from pipetrain.models.layers.stack import Stack
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step

_XAVIER_GAIN = 0.5**0.5


class _Attention(nn.Module):
    """The sizes, the dropout and the output projection that both kinds of attention have."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.stack, self.head_dim = stack, stack.head_dim
        self.query_dim = stack.heads * stack.head_dim
        self.key_dim = stack.key_value_heads * stack.head_dim
        self.scale = stack.head_dim**-0.5 if stack.scaled_scores else 1.0
        self.out = Linear(stack, self.query_dim, {"out": stack.embed_dim}, 1, zero_bias=True)
        self.dropout = Dropout(stack.attention_dropout)

    def _options(
        self, context: Context, queries: ops.Packed, keys: ops.Packed, causal: bool
    ) -> ops.AttentionOptions:
        """Describe one call of the operator, with a new dropout mask."""
        sizes, mask = (
            (self.stack.heads, self.stack.key_value_heads),
            self.dropout.next_mask(context),
        )
        return ops.AttentionOptions(queries, keys, *sizes, self.head_dim, self.scale, causal, mask)


class SelfAttention(_Attention):
    """Attention within each sentence. In a decoder it is causal."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        parts = {"q": self.query_dim, "k": self.key_dim, "v": self.key_dim}
        self.qkv = Linear(stack, stack.embed_dim, parts, _XAVIER_GAIN)
        self.relative = None
        if stack.positions == "relative":
            self.relative = init_parameter(Tensor.zero_, stack.relative_buckets, stack.heads)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        data, caches, is_decoder = context.data, context.caches, self.stack.is_decoder
        qkv = self.qkv(context, x)
        if isinstance(data, Step):
            cache = caches[self]
            query, key_value = qkv.split_with_sizes((self.query_dim, 2 * self.key_dim), 1)
            cache.append(data, key_value)
            rows, lengths = cache.index.rows, cache.index.lengths
            bias = self._position_bias(context, 0, rows.shape[1])
            output = ops.cached_attention(
                query, cache.table, rows, lengths, bias, self.head_dim, self.scale
            )
            return self.out(context, output)
        if context.is_decoding and is_decoder:
            caches[self] = SelfAttentionCache(context, qkv[:, self.query_dim :])
        sentences = data.target if is_decoder else data.source
        bias = self._position_bias(context, 1 - sentences.max_length, sentences.max_length)
        options = self._options(context, sentences, sentences, causal=is_decoder)
        return self.out(context, ops.attention([qkv], bias, options))

    def _position_bias(self, context: Context, start: int, stop: int) -> Tensor | None:
        """Return T5's bias, [heads, stop - start], for keys so many positions before the query."""
        if (table := self.relative) is None:
            return None

        def look_up() -> Tensor:
            distances = torch.arange(-start, -stop, -1, device=table.device)
            return table.T.index_select(1, relative_buckets(self.stack, distances))

        return context.once((id(table), start, stop), look_up)  # All layers have the same table.


class CrossAttention(_Attention):
    """Attention from each target to its encoded source."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        gain = _XAVIER_GAIN if stack.embed_dim == stack.encoder_dim else 1
        self.query = Linear(stack, stack.embed_dim, {"q": self.query_dim}, gain)
        self.key_value = Linear(stack, stack.encoder_dim, dict.fromkeys("kv", self.key_dim), gain)

    def forward(self, context: Context, x: Tensor, encoded: Tensor | None) -> Tensor:
        """`encoded` is None in a step of decoding, which finds the source in the cache."""
        data, caches, query = context.data, context.caches, self.query(context, x)
        if isinstance(data, Step):
            cache = caches[self]
            cache.select(data)
            output = ops.cached_attention(
                query, cache.table, cache.rows, cache.lengths, None, self.head_dim, self.scale
            )
            return self.out(context, output)
        key_value = self.key_value(context, encoded)
        if context.is_decoding:
            caches[self] = CrossAttentionCache(data.source, key_value)
        options = self._options(context, data.target, data.source, causal=False)
        return self.out(context, ops.attention([query, key_value], None, options))
