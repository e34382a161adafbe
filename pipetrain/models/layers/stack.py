"""The modules of the transformer's blocks. Activations are packed: [tokens, width]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.models.layers.attention import CrossAttention, SelfAttention
from pipetrain.models.layers.caches import History
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import Linear, Lookup, drawn
from pipetrain.models.layers.projection import projected_sums
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Logits
from pipetrain.schema import ModelConfig

_FIRST_POSITION = 2  # fairseq numbers positions from just after its padding index.


def _sinusoids(count: int, width: int) -> Tensor:
    half = width // 2
    frequencies = torch.exp(torch.arange(half, dtype=torch.float) * -(math.log(1e4) / (half - 1)))
    angles = torch.arange(_FIRST_POSITION, _FIRST_POSITION + count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Embedding(nn.Module):
    def __init__(self, side: str, vocab: int, width: int, pad: int, dropout: float) -> None:
        super().__init__()
        self.side = side
        self.weight = drawn(lambda t: t.normal_(std=width**-0.5)[pad].zero_(), vocab, width)
        self.dropout = Dropout(dropout)
        self._table = torch.empty(0)

    def forward(self, context: Context) -> Tensor:
        packed = getattr(context.data, self.side)
        positions = self._positions(packed.width).index_select(0, packed.positions)
        return self.dropout(context, self._embed(packed.tokens, positions))

    def start(self, context: Context) -> None:
        pass

    def step(self, context: Context) -> Tensor:
        step = context.data
        return self._embed(step.tokens, self._positions(step.position + 1)[step.position])

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        scale = math.sqrt(self.weight.shape[1])
        return torch.add(positions, Lookup.apply(self.weight, tokens), alpha=scale)

    def _positions(self, count: int) -> Tensor:
        if len(table := self._table) < count:
            table = _sinusoids(max(1024, 2 * count), self.weight.shape[1]).to(self.weight)
            self._table = table
        return table


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, width: int, hidden: int) -> None:
        super().__init__()
        # fairseq's pipeline architectures start these layers differently from its plain ones.
        xavier = config.arch.endswith("_pipeline_parallel")
        self.expand = Linear(width, hidden, gain=xavier, zero_bias=xavier)
        self.contract = Linear(hidden, width, gain=xavier, zero_bias=xavier)
        self.activation = F.relu_ if config.activation_fn == "relu" else F.gelu
        self.dropout = Dropout(config.activation_dropout)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        hidden = self.activation(self.expand(context, x))
        return self.contract(context, self.dropout(context, hidden))


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig, side: str) -> None:
        super().__init__()
        width = getattr(config, f"{side}_embed_dim")
        heads = getattr(config, f"{side}_attention_heads")
        self.pre_norm = getattr(config, f"{side}_normalize_before")
        self.attention = SelfAttention(width, heads, config.attention_dropout, side == "decoder")
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(config, width, getattr(config, f"{side}_ffn_embed_dim"))
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = Dropout(config.dropout)

    def _residual(
        self, context: Context, x: Tensor, norm: nn.Module, branch: Callable, *args: object
    ) -> Tensor:
        if self.pre_norm:
            return self.dropout(context, branch(context, norm(x), *args), x)
        return norm(self.dropout(context, branch(context, x, *args), x))


class EncoderLayer(_Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, "encoder")

    def forward(self, context: Context, x: Tensor) -> Tensor:
        x = self._residual(context, x, self.attention_norm, self.attention, context.data.source)
        return self._residual(context, x, self.feed_forward_norm, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, "decoder")
        self.cross_attention = CrossAttention(
            config.decoder_embed_dim,
            config.encoder_embed_dim,
            config.decoder_attention_heads,
            config.attention_dropout,
        )
        self.cross_attention_norm = nn.LayerNorm(config.decoder_embed_dim)

    def forward(self, context: Context, x: Tensor, encoded: Tensor) -> Tensor:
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


class EncoderNorm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.encoder_embed_dim
        self.norm = nn.LayerNorm(width) if config.encoder_normalize_before else nn.Identity()

    def forward(self, context: Context, x: Tensor) -> Tensor:
        return self.norm(x)


class Output(nn.Module):
    def __init__(self, config: ModelConfig, vocab: int, objective: Objective) -> None:
        super().__init__()
        width = config.decoder_embed_dim
        self.norm = nn.LayerNorm(width) if config.decoder_normalize_before else nn.Identity()
        self.weight = drawn(lambda t: t.normal_(std=width**-0.5), vocab, width)
        self.objective = objective

    def forward(self, context: Context, x: Tensor) -> tuple[Tensor, ...]:
        return projected_sums(context, self.norm(x), self.weight, self.objective).unbind()

    def start(self, context: Context) -> None:
        pass

    def step(self, context: Context, x: Tensor) -> Logits:
        weight = context.cast(self.weight)
        x = self.norm(x).to(weight.dtype)
        return lambda rows: x[rows] @ weight.T
