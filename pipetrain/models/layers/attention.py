"""Attention. A kernel takes tokens as they are packed, and torch's operators take them padded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain import kernels
from pipetrain.kernels.attention import LONGEST, Side, attend
from pipetrain.kernels.stepping import attend_to_rows
from pipetrain.models.layers.caches import History, Lineage, Memory, Sources
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.heads import Heads
from pipetrain.models.layers.linear import Linear, drawn
from pipetrain.models.layers.mixing import Scoring, mix
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.positions import relative_buckets
from pipetrain.models.layers.sublayer import Sublayer, keep_at_hand
from pipetrain.models.layers.tape import gradient_of
from pipetrain.models.pairs import Packed
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step

_GAIN = 0.5**0.5


def _side(projected: Tensor, layout: Packed) -> Side:
    return Side(projected, layout.rows, layout.lengths, layout.width)


class _Attention(Sublayer):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.heads, self.head_width = stack.heads, stack.head_width
        self.inner = stack.heads * stack.head_width
        self.scale = stack.head_width**-0.5 if stack.scaled_scores else 1.0
        self.out = Linear(stack, self.inner, {"out": stack.width}, gain=1, zero_bias=True)
        self.dropout = Dropout(stack.attention_dropout)

    def _fits_kernel(self, projected: Tensor, *layouts: Packed) -> bool:
        longest = max(self.head_width, *(layout.width for layout in layouts))
        return longest <= LONGEST and kernels.takes(projected)

    def _attend(
        self, context: Context, queries: Side, keys: Side, causal: bool, bias: Tensor | None
    ) -> tuple[Tensor, Callable]:
        dropout = self.dropout
        drawn = (context.next_seed(), dropout.threshold) if dropout.active else (None, None)
        shape = self.heads, self.head_width, self.scale
        return attend(queries, keys, *shape, causal, bias, drawn, context.tape is not None)

    def _finish_step(
        self, context: Context, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """From [B, heads, K, d / heads] to [B * K, d]."""
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=self.scale)
        return self.out(context, mixed.transpose(1, 2).reshape(-1, self.inner))


class SelfAttention(_Attention):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.qkv = Linear(stack, stack.width, dict.fromkeys("qkv", self.inner), _GAIN)
        self._stack, relative = stack, stack.positions == "relative"
        self.relative = drawn(Tensor.zero_, stack.buckets, stack.heads) if relative else None
        keep_at_hand(self)

    def forward(self, context: Context, x: Tensor, layout: Packed) -> Tensor:
        qkv, table, bias = self.qkv(context, x), self.relative, None
        if table is not None:
            buckets = relative_buckets(self._stack, Heads.of(layout, self.heads).distances()[0, 0])
            bias = self._bias(buckets)
        fits = layout.hidden is None and self._fits_kernel(qkv, layout)
        mixed, back = (self._packed if fits else self._padded)(context, qkv, layout, bias)

        def pull(gradient: Tensor) -> Tensor:
            of_qkv, of_bias = back(gradient)
            if of_bias is not None and table is not None:
                by_place = of_bias.sum(0, dtype=table.dtype).flatten(1).T
                gradient_of(table).index_add_(0, buckets.flatten(), by_place)
            return of_qkv

        if context.tape is not None:
            context.tape.append(pull)
        return self.out(context, mixed)

    def _packed(
        self, context: Context, qkv: Tensor, layout: Packed, bias: Tensor | None
    ) -> tuple[Tensor, Callable]:
        """Its way back gives the gradients of `qkv` and, in parts to be summed, of the bias."""
        side = _side(qkv, layout)
        mixed, fill = self._attend(context, side, side, self._stack.is_decoder, bias)

        def back(gradient: Tensor) -> tuple[Tensor, Tensor | None]:
            found = torch.empty_like(qkv)
            return found, fill(gradient, found, found, self._learns_bias)

        return mixed, back

    def _padded(
        self, context: Context, qkv: Tensor, layout: Packed, bias: Tensor | None
    ) -> tuple[Tensor, Callable]:
        heads, causal = Heads.of(layout, self.heads), self._stack.is_decoder
        # The fused operator hides later keys by itself. A mask would grow as the length squared.
        only_causal = causal and layout.hidden is None and bias is None and not self.dropout.active
        qkv, added = heads.spread(qkv, 3), None if only_causal else heads.blind(causal, qkv.dtype)
        if bias is not None:
            added = bias.to(qkv.dtype) if added is None else added + bias.to(qkv.dtype)
        scoring = Scoring(self.heads, self.scale, added, self._learns_bias, only_causal)
        query, key, value = qkv.unbind()
        mixed, fill = mix(context, query, key, value, scoring, self.dropout)

        def back(gradient: Tensor) -> tuple[Tensor, Tensor | None]:
            assert fill
            found = torch.empty_like(qkv)
            of_added = fill(heads.spread_gradient(gradient), *found.unbind())
            return heads.pack(found, 3), of_added

        return heads.pack(mixed, 1), back

    @property
    def _learns_bias(self) -> bool:
        return self.relative is not None and self.relative.requires_grad

    def step(self, context: Context, x: Tensor, history: History | Lineage) -> Tensor:
        """For the newest token of each hypothesis; x is [B * K, d]."""
        step: Step = context.data
        qkv, bias = self.qkv(context, x), None
        if isinstance(history, Lineage):
            history.extend(qkv[:, self.inner :], step)
            if self.relative is not None:
                distances = torch.arange(-step.position, 1, device=x.device)
                bias = self._bias(relative_buckets(self._stack, distances))
            cached = history.table, history.rows, None
            return self.out(context, attend_to_rows(qkv, *cached, bias, self.heads, self.scale))
        # Hypotheses that share a history are a row together.
        together = 1 if step.ancestors is None else step.width
        qkv = qkv.view(-1, together, 3, self.heads, self.head_width)
        qkv = qkv.permute(0, 2, 3, 1, 4)
        key, value = history.extend(qkv[:, 1:], step).unbind(1)
        mask = step.ancestors[:, None] if step.ancestors is not None and together > 1 else None
        if self.relative is not None:
            bias = self._bias(relative_buckets(self._stack, step.positions[None] - step.position))
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
        return self._finish_step(context, qkv[:, 0], key, value, mask)

    def _bias(self, buckets: Tensor) -> Tensor:
        """What relative positions add to the scores: [1, heads, queries, keys]."""
        assert self.relative is not None
        return self.relative.T.index_select(1, buckets.flatten()).view(1, -1, *buckets.shape)


class CrossAttention(_Attention):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        gain = _GAIN if stack.width == stack.source_width else 1
        self.query = Linear(stack, stack.width, {"q": self.inner}, gain)
        self.key_value = Linear(stack, stack.source_width, dict.fromkeys("kv", self.inner), gain)
        keep_at_hand(self)

    def forward(self, context: Context, x: Tensor, encoded: Tensor) -> Tensor:
        data, tape = context.data, context.tape
        query = self.query(context, x)
        start = len(tape or ())
        both = self.key_value(context, encoded, pulled=encoded.requires_grad)
        fits = self._fits_kernel(query, data.source, data.target)
        mixed, back = (self._packed if fits else self._padded)(context, query, both)

        def pull(gradient: Tensor) -> Tensor:
            of_query, of_both = back(gradient)
            others.append(to_encoded.pull(of_both))
            return of_query

        if tape is not None:
            to_encoded, others = tape.cut(start), tape.others
            tape.append(pull)
        return self.out(context, mixed)

    def _packed(self, context: Context, query: Tensor, both: Tensor) -> tuple[Tensor, Callable]:
        sides = _side(query, context.data.target), _side(both, context.data.source)
        mixed, fill = self._attend(context, *sides, causal=False, bias=None)

        def back(gradient: Tensor) -> tuple[Tensor, Tensor]:
            found = torch.empty_like(query), torch.empty_like(both)
            fill(gradient, *found, False)
            return found

        return mixed, back

    def _padded(self, context: Context, query: Tensor, both: Tensor) -> tuple[Tensor, Callable]:
        data = context.data
        source, target = Heads.of(data.source, self.heads), Heads.of(data.target, self.heads)
        query, both = target.spread(query, 1)[0], source.spread(both, 2)
        key, value = both.unbind()
        scoring = Scoring(self.heads, self.scale, source.blind(False, query.dtype))
        mixed, fill = mix(context, query, key, value, scoring, self.dropout)

        def back(gradient: Tensor) -> tuple[Tensor, Tensor]:
            assert fill
            of_query, of_both = torch.empty_like(query), torch.empty_like(both)
            fill(target.spread_gradient(gradient), of_query, *of_both.unbind())
            return target.pack(of_query, 1), source.pack(of_both, 2)

        return target.pack(mixed, 1), back

    def read(self, context: Context, encoded: Tensor) -> Memory | Sources:
        source: Packed = context.data.source
        both = self.key_value(context, encoded)
        if kernels.takes(both):
            return Sources(both, source.rows.view(-1, source.width).clone(), source.lengths.clone())
        both = Heads.of(source, self.heads).spread(both, 2)
        key, value = both.unflatten(1, (-1, self.heads)).unbind()
        return Memory(key, value, None if source.mask is None else source.mask.clone())

    def step(self, context: Context, x: Tensor, memory: Memory | Sources) -> Tensor:
        """A sentence's hypotheses stand where its positions do in training; x is [B * K, d]."""
        memory.follow(context.data)
        query = self.query(context, x)
        if isinstance(memory, Sources):
            cached = memory.table, memory.rows, memory.lengths
            return self.out(context, attend_to_rows(query, *cached, None, self.heads, self.scale))
        query = query.view(len(memory.key), -1, self.heads, self.head_width)
        key, value, mask = memory.key, memory.value, memory.mask
        return self._finish_step(context, query.transpose(1, 2), key, value, mask)
