"""An encoder layer and a decoder layer."""

import random
from collections.abc import Callable

from torch import Tensor, nn

from pipetrain.models.layers.attention import CrossAttention, SelfAttention
from pipetrain.models.layers.caches import History
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.options import ACTIVATIONS, Stack
from pipetrain.runtime.context import Context


class FeedForward(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        xavier, self._gated = stack.first_weights == "xavier", stack.gated
        inner = ("ffn_in",) * (1 + stack.gated)
        self.expand = Linear(stack, stack.width, stack.hidden, inner, xavier, zero_bias=xavier)
        self.contract = Linear(stack, stack.hidden, stack.width, ("ffn_out",), xavier, xavier)
        self._activation = stack.activation
        self.dropout = Dropout(stack.activation_dropout)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        activate, hidden = ACTIVATIONS[self._activation], self.expand(context, x)
        if self._gated:
            gate, linear = hidden.chunk(2, dim=1)
            hidden = activate(gate.clone()) * linear
        else:
            hidden = activate(hidden)
        return self.contract(context, self.dropout(context, hidden))


class _Layer(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._pre_norm, self._layerdrop = stack.pre_norm, stack.layerdrop
        self.attention, self.attention_norm = SelfAttention(stack), stack.norm()
        self.feed_forward, self.feed_forward_norm = FeedForward(stack), stack.norm()
        self.dropout = Dropout(stack.dropout)

    def _is_dropped(self, context: Context) -> bool:
        if not (self.training and self._layerdrop):
            return False
        return random.Random(context.next_seed()).random() < self._layerdrop

    def _residual(
        self, context: Context, x: Tensor, norm: nn.Module, branch: Callable, *args: object
    ) -> Tensor:
        if self._pre_norm:
            return self.dropout(context, branch(context, norm(x), *args), x)
        return norm(self.dropout(context, branch(context, x, *args), x))


class EncoderLayer(_Layer):
    def forward(self, context: Context, x: Tensor) -> Tensor:
        if self._is_dropped(context):
            return x
        x = self._residual(context, x, self.attention_norm, self.attention, context.data.source)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.cross_attention, self.cross_attention_norm = CrossAttention(stack), stack.norm()

    def forward(self, context: Context, x: Tensor, encoded: Tensor) -> Tensor:
        if self._is_dropped(context):
            return x
        target, cross = context.data.target, self.cross_attention
        memory = cross.read(context, encoded, context.data.source)
        x = self._residual(context, x, self.attention_norm, self.attention, target)
        x = self._residual(context, x, self.cross_attention_norm, cross, memory, target)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)

    def start(self, context: Context, encoded: Tensor) -> None:
        memory = self.cross_attention.read(context, encoded, context.data.source)
        context.caches[self] = History(), memory.for_decoding()

    def step(self, context: Context, x: Tensor) -> Tensor:
        history, memory = context.caches[self]
        x = self._residual(context, x, self.attention_norm, self.attention.step, history)
        x = self._residual(context, x, self.cross_attention_norm, self.cross_attention.step, memory)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)
