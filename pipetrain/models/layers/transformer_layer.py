"""The encoder and decoder layers of Vaswani et al. (2017), and that of decoder-only models."""

import random

from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.attention import CrossAttention, SelfAttention
from pipetrain.models.layers.block import BlockModule
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.norms import LayerNorm
from pipetrain.models.layers.stack import Stack
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step


class FeedForward(nn.Module):
    """Two linear layers with an activation between them, which may be gated."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.gated, self.activation, xavier = stack.gated, stack.activation, stack.init == "xavier"
        parts = dict.fromkeys(["ffn_gate", "ffn_in"] if stack.gated else ["ffn_in"], stack.ffn_dim)
        self.expand = Linear(stack, stack.embed_dim, parts, xavier, zero_bias=xavier)
        self.contract = Linear(stack, stack.ffn_dim, {"ffn_out": stack.embed_dim}, xavier, xavier)
        self.dropout = Dropout(stack.activation_dropout)

    def forward(
        self, context: Context, x: ops.LinearInput, residual: Tensor | None = None
    ) -> Tensor:
        if self.gated:
            hidden = ops.gated_activation(self.expand(context, x), self.activation)
        elif self.activation == "relu" and context.is_decoding:
            hidden = self.expand(context, x, relu=True)
        else:
            hidden = ops.activation(self.expand(context, x), self.activation, inplace=True)
        return self.contract(context, self.dropout(context, hidden), residual)


class TransformerLayer(BlockModule):
    """What encoder and decoder layers have in common."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.pre_norm, self.layerdrop = stack.pre_norm, stack.layerdrop
        self.attention, self.attention_norm = SelfAttention(stack), LayerNorm(stack)
        self.feed_forward, self.feed_forward_norm = FeedForward(stack), LayerNorm(stack)
        self.dropout = Dropout(stack.dropout)

    def is_dropped(self, context: Context) -> bool:
        """Decide whether LayerDrop skips this layer for this chunk."""
        if not (self.training and self.layerdrop):
            return False
        return random.Random(context.next_seed()).random() < self.layerdrop

    def residual(
        self, context: Context, x: Tensor, sublayer: nn.Module, norm: LayerNorm, *args: object
    ) -> Tensor:
        """Return `x + dropout(sublayer(x))`, with the norm before the sublayer or after the sum."""
        inputs = norm.for_linear(context, x) if self.pre_norm else x
        if context.is_decoding:  # Nothing is dropped, so the sublayer's last product adds x.
            x = sublayer(context, inputs, *args, residual=x)
        else:
            x = self.dropout(context, sublayer(context, inputs, *args), x)
        return x if self.pre_norm else norm(x)


class EncoderLayer(TransformerLayer):
    def forward(self, context: Context, x: Tensor) -> Tensor:
        if self.is_dropped(context):
            return x
        x = self.residual(context, x, self.attention, self.attention_norm)
        return self.residual(context, x, self.feed_forward, self.feed_forward_norm)


class DecoderLayer(TransformerLayer):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.cross_attention, self.cross_attention_norm = CrossAttention(stack), LayerNorm(stack)

    def forward(self, context: Context, x: Tensor, encoded: Tensor | None = None) -> Tensor:
        if self.is_dropped(context):
            return x
        x = self.residual(context, x, self.attention, self.attention_norm)
        x = self.residual(context, x, self.cross_attention, self.cross_attention_norm, encoded)
        return self.residual(context, x, self.feed_forward, self.feed_forward_norm)


class DecoderOnlyLayer(TransformerLayer):
    """Causal attention and a feed-forward layer, each after a norm and perhaps before one."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.drops_prompt = stack.drops_prompt
        self.attention_output_norm = LayerNorm(stack) if stack.branch_norms else None
        self.feed_forward_output_norm = LayerNorm(stack) if stack.branch_norms else None

    def forward(self, context: Context, x: Tensor) -> Tensor:
        if self.is_dropped(context):
            return x
        branch = self.attention(context, self.attention_norm.for_linear(context, x))
        if self.drops_prompt and not isinstance(context.data, Step):
            x = context.data.target_rows(x)
        x = self._add(context, x, branch, self.attention_output_norm)
        branch = self.feed_forward(context, self.feed_forward_norm.for_linear(context, x))
        return self._add(context, x, branch, self.feed_forward_output_norm)

    def _add(self, context: Context, x: Tensor, branch: Tensor, norm: nn.Module | None) -> Tensor:
        return self.dropout(context, branch if norm is None else norm(branch.to(x.dtype)), x)
