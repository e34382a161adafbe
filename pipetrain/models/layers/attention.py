"""Multi-head self-attention and cross-attention, on packed tokens."""

import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.init import init_parameter
from pipetrain.models.layers.kv_cache import CrossAttentionCache, SelfAttentionCache
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.norms import LayerNorm
from pipetrain.models.layers.positions import relative_buckets
from pipetrain.models.layers.rotary import Rotary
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
        self.scale = stack.score_scale or stack.head_dim**-0.5
        self.out = Linear(stack, self.query_dim, {"out": stack.embed_dim}, 1, zero_bias=True)
        self.dropout = Dropout(stack.attention_dropout)

    def _options(
        self, context: Context, queries: ops.Packed, keys: ops.Packed, causal: bool
    ) -> ops.AttentionOptions:
        """Describe one call of the operator, with a new dropout mask."""
        stack, mask = self.stack, self.dropout.next_mask(context)
        sizes = stack.heads, stack.key_value_heads, self.head_dim
        window = stack.window if stack.window < keys.max_length else 0
        return ops.AttentionOptions(
            queries, keys, *sizes, self.scale, causal, mask, window, stack.score_cap
        )


class SelfAttention(_Attention):
    """Attention within each sentence. In a decoder it is causal."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        parts = {"q": self.query_dim, "k": self.key_dim, "v": self.key_dim}
        self.qkv = Linear(stack, stack.embed_dim, parts, _XAVIER_GAIN)
        self.relative = None
        if stack.positions == "relative":
            self.relative = init_parameter(Tensor.zero_, stack.relative_buckets, stack.heads)
        if stack.head_norm:
            self.query_norm, self.key_norm = (LayerNorm(stack, self.head_dim) for _ in range(2))

    def forward(
        self, context: Context, x: ops.LinearInput, residual: Tensor | None = None
    ) -> Tensor:
        data, is_decoder, qkv = context.data, self.stack.is_decoder, self.qkv(context, x)
        if self.stack.rotary:
            qkv = self._rotate(context, qkv, self.stack.rotary)
        if isinstance(data, Step):
            return self.out(context, self._attend_to_cache(context, qkv), residual)
        if context.is_decoding and is_decoder:
            context.caches[self] = SelfAttentionCache(context, qkv[:, self.query_dim :])
        queries = keys = data.decoder_input if is_decoder else data.source
        tensors = [qkv]
        if shared := data.shared_prefix:  # Each sentence gets a copy of the prefix's keys.
            query, key_value = qkv.split_with_sizes((self.query_dim, 2 * self.key_dim), 1)
            keys, tensors = shared.keys, [query, ops.repeat_prefix(key_value, shared.layout)]
        bias = self._position_bias(context, 1 - keys.max_length, keys.max_length)
        options = self._options(context, queries, keys, causal=is_decoder)
        output = ops.attention(tensors, bias, options)
        output = data.target_rows(output) if self.stack.drops_prompt else output
        return self.out(context, output, residual)

    def _attend_to_cache(self, context: Context, qkv: Tensor) -> Tensor:
        """Attend with the newest token of each hypothesis."""
        stack, cache = self.stack, context.caches[self]
        query, key_value = qkv.split_with_sizes((self.query_dim, 2 * self.key_dim), 1)
        cache.append(context.data, key_value)
        rows, lengths = cache.index.within(stack.window)
        bias = self._position_bias(context, 0, rows.shape[1])
        return ops.cached_attention(
            query, cache.table, rows, lengths, bias, self.head_dim, self.scale, stack.score_cap
        )

    def _rotate(self, context: Context, qkv: Tensor, rotary: Rotary) -> Tensor:
        """Turn the queries and the keys by their positions, and normalise them if that is asked."""
        stack, data = self.stack, context.data
        tokens = data if isinstance(data, Step) else data.decoder_input
        cos, sin = context.once(rotary, lambda: rotary.at(tokens.positions, data.max_length))
        if stack.head_norm == "before":
            qkv = self._normalize_heads(qkv)
        qkv = ops.rotary(qkv, cos, sin, stack.heads + stack.key_value_heads)
        return self._normalize_heads(qkv) if stack.head_norm == "after" else qkv

    def _normalize_heads(self, qkv: Tensor) -> Tensor:
        stack, gains = self.stack, (self.query_norm.gain, self.key_norm.gain)
        return ops.head_norm(qkv, *gains, stack.heads, stack.key_value_heads, stack.norm_eps)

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

    def forward(
        self,
        context: Context,
        x: ops.LinearInput,
        encoded: Tensor | None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`encoded` is None in a step of decoding, which finds the source in the cache."""
        data, caches, query = context.data, context.caches, self.query(context, x)
        if isinstance(data, Step):
            cache = caches[self]
            cache.select(data)
            output = ops.cached_attention(
                query, cache.table, cache.rows, cache.lengths, None, self.head_dim, self.scale
            )
            return self.out(context, output, residual)
        key_value = self.key_value(context, encoded)
        if context.is_decoding:
            caches[self] = CrossAttentionCache(data.source, key_value)
        options = self._options(context, data.target, data.source, causal=False)
        return self.out(context, ops.attention([query, key_value], None, options), residual)
