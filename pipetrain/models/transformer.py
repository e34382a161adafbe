"""fairseq's transformer, as the list of blocks that --pipeline-balance counts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pipetrain.models.family import Family, WeightNames
from pipetrain.models.layers.ends import Embedding, FinalNorm, Output
from pipetrain.models.layers.layer import DecoderLayer, EncoderLayer
from pipetrain.models.layers.options import Stack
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
    """The pretrained families are this one with other options and names."""

    def stack(self, side: str) -> Stack:
        config, own = self.config, partial(_of_side, self.config, side)
        width, decoder = own("embed_dim"), side == "decoder"
        first_weights = "bert" if config.arch.startswith(("bart_", "mbart_")) else "fairseq"
        longest = config.max_target_positions if decoder else config.max_source_positions
        return Stack(
            is_decoder=decoder,
            layers=own("layers"),
            width=width,
            source_width=config.encoder_embed_dim,
            heads=own("attention_heads"),
            head_width=width // own("attention_heads"),
            hidden=own("ffn_embed_dim"),
            activation=config.activation_fn,
            pre_norm=own("normalize_before"),
            final_norm=own("normalize_before") and not (decoder and config.no_decoder_final_norm),
            embedding_norm=config.layernorm_embedding,
            embedding_scale=1.0 if config.no_scale_embedding else math.sqrt(width),
            positions="learned" if own("learned_pos") else "sinusoids",
            learned_positions=longest,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=config.activation_dropout,
            layerdrop=own("layerdrop"),
            first_weights="xavier" if config.arch.endswith("_pipeline_parallel") else first_weights,
        )

    def ties(self) -> tuple[bool, bool, bool]:
        """Which of the source embedding, the target embedding and the output are one weight."""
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
            _block(
                encoder,
                "source_embedding",
                partial(Embedding, encoder, vocabulary.source.size, pad, False),
                shares=source_tie,
            ),
            *_layers(encoder),
            _block(
                encoder,
                "encoder_norm",
                partial(FinalNorm, encoder),
                reads=("source",),
                writes=("memory",),
            ),
            _block(
                decoder,
                "target_embedding",
                partial(Embedding, decoder, vocabulary.target.size, pad, pad == vocabulary.start),
                shares=target_tie,
            ),
            *_layers(decoder),
            _block(
                decoder,
                "output",
                partial(Output, decoder, vocabulary.target.size, objective),
                reads=("target",),
                writes=objective.metrics,
                shares=output_tie,
                cost=decoder.width * vocabulary.target.size,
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
    return {
        f"{ours}.{kind}": tuple(f"{part}.{kind}" for part in theirs)
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
    }


def _of_side(config: ModelConfig, side: str, key: str) -> Any:
    return getattr(config, f"{side}_{key}")


def _layers(stack: Stack) -> list[Block]:
    side, inner = "decoder" if stack.is_decoder else "encoder", stack.heads * stack.head_width
    # Multiplications for each token.
    cost = stack.width * (4 * inner + (2 + stack.gated) * stack.hidden)
    cost += 2 * inner * (stack.width + stack.source_width) * stack.is_decoder
    shares = {"attention.relative": f"{side} positions"} if stack.positions == "relative" else {}
    return [
        _block(
            stack,
            f"{side}.{index}",
            partial(DecoderLayer if stack.is_decoder else EncoderLayer, stack),
            reads=("target", "memory") if stack.is_decoder else ("source",),
            shares=shares,
            kind=f"{side} layer",
            cost=cost,
            cached=2 * inner * stack.is_decoder,
        )
        for index in range(stack.layers)
    ]


def _block(stack: Stack, name: str, build: Callable, **details: Any) -> Block:
    side = "target" if stack.is_decoder else "source"
    block = Block(
        build, reads=(), writes=side, shapes=partial(_shapes, f"{side}_tokens", stack.width)
    )
    usual = {"kind": name.replace("_", " "), "cost": stack.width, "per_token": stack.is_decoder}
    return block._replace(name=name, **usual | details)


def _shapes(tokens: str, width: int, pairs: Pairs) -> list[Shape]:
    return [(getattr(pairs, tokens), width)]
