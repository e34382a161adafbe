"""fairseq's transformer, as the list of blocks that --pipeline-balance counts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from torch import nn

from pipetrain.models.family import Family, WeightNames
from pipetrain.models.layers.embedding import Embedding
from pipetrain.models.layers.output import FinalNorm, Output
from pipetrain.models.layers.stack import Stack
from pipetrain.models.layers.transformer_layer import DecoderLayer, EncoderLayer
from pipetrain.models.pairs import Pairs
from pipetrain.objectives.objective import Objective
from pipetrain.planning.blocks import Block, Shape
from pipetrain.schema import ModelConfig

_LAYER_NAMES = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": ("self_attn.out_proj",),
    "attention_norm": ("self_attn_layer_norm",),
    "cross_attention.query": ("encoder_attn.q_proj",),
    "cross_attention.key_value": ("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "cross_attention.out": ("encoder_attn.out_proj",),
    "cross_attention_norm": ("encoder_attn_layer_norm",),
    "feed_forward.expand": ("fc1",),
    "feed_forward.contract": ("fc2",),
    "feed_forward_norm": ("final_layer_norm",),
}


class TransformerFamily(Family):
    """The encoder-decoder transformer. The pretrained families give it other options and names."""

    encoder_layer: ClassVar[type[nn.Module]] = EncoderLayer
    decoder_layer: ClassVar[type[nn.Module]] = DecoderLayer

    def stack(self, side: str) -> Stack:
        """Return the options of the "encoder" or the "decoder"."""
        config, setting = self.config, partial(_side_setting, self.config, side)
        embed_dim, heads, decoder = (
            setting("embed_dim"),
            setting("attention_heads"),
            side == "decoder",
        )
        init = "bert" if config.arch.startswith(("bart_", "mbart_")) else "fairseq"
        longest = config.max_target_positions if decoder else config.max_source_positions
        return Stack(
            is_decoder=decoder,
            layers=setting("layers"),
            embed_dim=embed_dim,
            encoder_dim=config.encoder_embed_dim,
            heads=heads,
            key_value_heads=heads,
            head_dim=embed_dim // heads,
            ffn_dim=setting("ffn_embed_dim"),
            activation=config.activation_fn,
            pre_norm=setting("normalize_before"),
            final_norm=setting("normalize_before")
            and not (decoder and config.no_decoder_final_norm),
            embedding_norm=config.layernorm_embedding,
            embedding_scale=1.0 if config.no_scale_embedding else math.sqrt(embed_dim),
            positions="learned" if setting("learned_pos") else "sinusoids",
            learned_positions=longest,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=config.activation_dropout,
            layerdrop=setting("layerdrop"),
            init="xavier" if config.arch.endswith("_pipeline_parallel") else init,
        )

    def ties(self) -> tuple[bool, bool, bool]:
        """Return which of the source embedding, the target embedding and the output are tied."""
        everything = self.config.share_all_embeddings
        decoder = everything or self.config.share_decoder_input_output_embed
        return everything, decoder, decoder

    def blocks(self, objective: Objective) -> list[Block]:
        encoder, decoder, vocabulary = self.stack("encoder"), self.stack("decoder"), self.vocabulary
        source_tie, target_tie, output_tie = (
            {"weight": "embedding"} if t else {} for t in self.ties()
        )
        pad = None if encoder.positions == "relative" else vocabulary.pad
        return [
            make_block(
                encoder,
                "source_embedding",
                partial(Embedding, encoder, vocabulary.source.size, pad, False),
                shares=source_tie,
            ),
            *_layer_blocks(encoder, self.encoder_layer),
            make_block(
                encoder,
                "encoder_norm",
                partial(FinalNorm, encoder),
                reads=("source",),
                writes=("memory",),
            ),
            make_block(
                decoder,
                "target_embedding",
                partial(Embedding, decoder, vocabulary.target.size, pad, pad == vocabulary.start),
                shares=target_tie,
            ),
            *_layer_blocks(decoder, self.decoder_layer),
            make_block(
                decoder,
                "output",
                partial(Output, decoder, vocabulary.target.size, objective),
                reads=("target",),
                writes=objective.metrics,
                shares=output_tie,
                cost=decoder.embed_dim * vocabulary.target.size,
            ),
        ]

    def weight_names(self) -> WeightNames:
        modules: WeightNames = {
            "source_embedding": ("encoder.embed_tokens",),
            "source_embedding.norm": ("encoder.layernorm_embedding",),
            "encoder_norm.norm": ("encoder.layer_norm",),
            "target_embedding": ("decoder.embed_tokens",),
            "target_embedding.norm": ("decoder.layernorm_embedding",),
            "output.norm": ("decoder.layer_norm",),
            "output": ("decoder.output_projection",),
        }
        for side in ("encoder", "decoder"):
            for index in range(self.stack(side).layers):
                for ours, theirs in _LAYER_NAMES.items():
                    parts = tuple(f"{side}.layers.{index}.{part}" for part in theirs)
                    modules[f"{side}.{index}.{ours}"] = parts
        return weights_and_biases(modules) | {
            "source_embedding.positions": ("encoder.embed_positions.weight",),
            "target_embedding.positions": ("decoder.embed_positions.weight",),
        }


def weights_and_biases(modules: WeightNames) -> WeightNames:
    """Turn a table of modules' names into one of their weights' and biases' names."""
    return {
        f"{ours}.{kind}": tuple(f"{part}.{kind}" for part in theirs)
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
    }


def _side_setting(config: ModelConfig, side: str, key: str) -> Any:
    """Return a setting such as `encoder_layers`, from its side and the rest of its name."""
    return getattr(config, f"{side}_{key}")


def layer_cost(stack: Stack) -> int:
    """Count a token's multiplications in one self-attention and one feed-forward layer."""
    heads_dim = (stack.heads + stack.key_value_heads) * stack.head_dim
    return stack.embed_dim * (2 * heads_dim + (2 + stack.gated) * stack.ffn_dim)


def _layer_blocks(stack: Stack, layer: type[nn.Module]) -> list[Block]:
    """Return a block for each layer of a stack."""
    side = "decoder" if stack.is_decoder else "encoder"
    query_dim, key_dim = stack.heads * stack.head_dim, stack.key_value_heads * stack.head_dim
    cost = layer_cost(stack)
    if stack.is_decoder:
        cost += 2 * (query_dim * stack.embed_dim + key_dim * stack.encoder_dim)
    shares = {"attention.relative": f"{side} positions"} if stack.positions == "relative" else {}
    return [
        make_block(
            stack,
            f"{side}.{index}",
            partial(layer, stack),
            reads=("target", "memory") if stack.is_decoder else ("source",),
            shares=shares,
            kind=f"{side} layer",
            cost=cost,
            cached=2 * key_dim if stack.is_decoder else 0,
        )
        for index in range(stack.layers)
    ]


def make_block(stack: Stack, name: str, build: Callable, **details: Any) -> Block:
    """Return a block that writes its side's hidden states, unless `details` say otherwise."""
    side = "target" if stack.is_decoder else "source"
    block = Block(
        build,
        reads=(),
        writes=side,
        shapes=partial(hidden_shapes, f"{side}_tokens", stack.embed_dim),
    )
    defaults = {
        "kind": name.replace("_", " "),
        "cost": stack.embed_dim,
        "per_token": stack.is_decoder,
    }
    return block._replace(name=name, **defaults | details)


def hidden_shapes(tokens: str, embed_dim: int, pairs: Pairs) -> list[Shape]:
    """Return the shape of a block's output. The chunk's attribute `tokens` counts its rows."""
    return [(getattr(pairs, tokens), embed_dim)]
