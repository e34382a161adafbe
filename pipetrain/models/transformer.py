"""fairseq's transformer, as the list of blocks that --pipeline-balance counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pipetrain.models.family import Family, WeightNames
from pipetrain.models.layers.stack import DecoderLayer, Embedding, EncoderLayer, EncoderNorm, Output
from pipetrain.models.pairs import Pairs
from pipetrain.objectives.objective import Objective
from pipetrain.planning.blocks import Block, Shape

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
    def blocks(self, objective: Objective) -> list[Block]:
        config, vocabulary = self.config, self.vocabulary
        source, target = config.encoder_embed_dim, config.decoder_embed_dim
        tie = {"weight": "embedding"}
        source_tie = tie if config.share_all_embeddings else {}
        target_tie = tie if source_tie or config.share_decoder_input_output_embed else {}
        on_source, on_target = partial(_block, "source", source), partial(_block, "target", target)
        embedding = partial(Embedding, pad=vocabulary.pad, dropout=config.dropout)

        # Costs are multiplications for each token.
        encoder = [
            on_source(
                f"encoder.{index}",
                partial(EncoderLayer, config),
                reads=("source",),
                kind="encoder layer",
                cost=source * (4 * source + 2 * config.encoder_ffn_embed_dim),
            )
            for index in range(config.encoder_layers)
        ]
        decoder = [
            on_target(
                f"decoder.{index}",
                partial(DecoderLayer, config),
                reads=("target", "memory"),
                kind="decoder layer",
                cost=target * (6 * target + 2 * source + 2 * config.decoder_ffn_embed_dim),
                cached=2 * target,
            )
            for index in range(config.decoder_layers)
        ]
        return [
            on_source(
                "source_embedding",
                partial(embedding, "source", vocabulary.source.size, source),
                shares=source_tie,
            ),
            *encoder,
            on_source(
                "encoder_norm", partial(EncoderNorm, config), reads=("source",), writes=("memory",)
            ),
            on_target(
                "target_embedding",
                partial(embedding, "target", vocabulary.target.size, target),
                shares=target_tie,
            ),
            *decoder,
            on_target(
                "output",
                partial(Output, config, vocabulary.target.size, objective),
                reads=("target",),
                writes=objective.metrics,
                shares=target_tie,
                cost=target * vocabulary.target.size,
            ),
        ]

    def weight_names(self) -> WeightNames:
        modules: WeightNames = {
            "source_embedding": ("encoder.embed_tokens",),
            "encoder_norm.norm": ("encoder.layer_norm",),
            "target_embedding": ("decoder.embed_tokens",),
            "output.norm": ("decoder.layer_norm",),
            "output": ("decoder.output_projection",),
        }
        for side in ("encoder", "decoder"):
            for index in range(getattr(self.config, f"{side}_layers")):
                for ours, theirs in _LAYER_NAMES.items():
                    parts = tuple(f"{side}.layers.{index}.{part}" for part in theirs)
                    modules[f"{side}.{index}.{ours}"] = parts
        return {
            f"{ours}.{kind}": tuple(f"{part}.{kind}" for part in theirs)
            for ours, theirs in modules.items()
            for kind in ("weight", "bias")
        }


def _block(side: str, width: int, name: str, build: Callable, **details: Any) -> Block:
    block = Block(build, reads=(), writes=side, shapes=partial(_shapes, f"{side}_tokens", width))
    usual = {"kind": name.replace("_", " "), "cost": width, "per_token": side == "target"}
    return block._replace(name=name, **usual | details)


def _shapes(tokens: str, width: int, pairs: Pairs) -> list[Shape]:
    return [(getattr(pairs, tokens), width)]
