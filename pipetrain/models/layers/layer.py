"""An encoder layer and a decoder layer."""

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipetrain.models.layers.activations import ACTIVATIONS
from pipetrain.models.layers.attention import CrossAttention, SelfAttention
from pipetrain.models.layers.caches import History, Lineage, Sources
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.norms import make_norm
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.sublayer import Sublayer, keep_at_hand
from pipetrain.models.layers.tape import taped
from pipetrain.runtime.context import Context


class FeedForward(Sublayer):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        xavier, self._gated = stack.first_weights == "xavier", stack.gated
        inner = dict.fromkeys(("ffn_gate", "ffn_in") if stack.gated else ("ffn_in",), stack.hidden)
        self.expand = Linear(stack, stack.width, inner, xavier, zero_bias=xavier)
        self.contract = Linear(stack, stack.hidden, {"ffn_out": stack.width}, xavier, xavier)
        self._activation = stack.activation
        self.dropout = Dropout(stack.activation_dropout)
        keep_at_hand(self)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        (activate, pull), hidden = ACTIVATIONS[self._activation], self.expand(context, x)
        if self._gated:
            gate, linear = hidden.chunk(2, dim=1)
            opened = activate(gate)
            output = opened * linear
            if context.tape is not None:
                context.tape.append(lambda g: torch.cat([pull(g * linear, gate), g * opened], 1))
        else:
            output = activate(hidden)
            if context.tape is not None:
                context.tape.append(lambda gradient: pull(gradient, hidden))
        return self.contract(context, self.dropout(context, output))


class _Layer(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._pre_norm, self._layerdrop = stack.pre_norm, stack.layerdrop
        self.attention, self.attention_norm = SelfAttention(stack), make_norm(stack)
        self.feed_forward, self.feed_forward_norm = FeedForward(stack), make_norm(stack)
        self.dropout = Dropout(stack.dropout)
        keep_at_hand(self)

    def _is_dropped(self, context: Context) -> bool:
        if not (self.training and self._layerdrop):
            return False
        return random.Random(context.next_seed()).random() < self._layerdrop

    def _residual(
        self, context: Context, x: Tensor, norm: nn.Module, branch: Callable, *args: object
    ) -> Tensor:
        tape, start = context.tape, len(context.tape or ())
        found = branch(context, norm(context, x) if self._pre_norm else x, *args)
        found = self.dropout(context, found, x)
        if tape is not None:
            own = tape.cut(start)
            tape.append(lambda gradient: own.pull(gradient).add_(gradient))
        return found if self._pre_norm else norm(context, found)


class EncoderLayer(_Layer):
    def forward(self, context: Context, x: Tensor) -> Tensor:
        return x if self._is_dropped(context) else taped(context, self, self._run, x)

    def _run(self, context: Context, x: Tensor) -> Tensor:
        x = self._residual(context, x, self.attention_norm, self.attention, context.data.source)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.cross_attention, self.cross_attention_norm = CrossAttention(stack), make_norm(stack)
        keep_at_hand(self)

    def forward(self, context: Context, x: Tensor, encoded: Tensor) -> Tensor:
        return x if self._is_dropped(context) else taped(context, self, self._run, x, encoded)

    def _run(self, context: Context, x: Tensor, encoded: Tensor) -> Tensor:
        x = self._residual(context, x, self.attention_norm, self.attention, context.data.target)
        x = self._residual(context, x, self.cross_attention_norm, self.cross_attention, encoded)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)

    def start(self, context: Context, encoded: Tensor) -> None:
        memory = self.cross_attention.read(context, encoded)
        history = Lineage(memory.table) if isinstance(memory, Sources) else History()
        context.caches[self] = history, memory

    def step(self, context: Context, x: Tensor) -> Tensor:
        history, memory = context.caches[self]
        x = self._residual(context, x, self.attention_norm, self.attention.step, history)
        x = self._residual(context, x, self.cross_attention_norm, self.cross_attention.step, memory)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)
