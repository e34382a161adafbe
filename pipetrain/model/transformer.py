"""The transformer, as the list of blocks that --pipeline-balance counts."""

from functools import partial

from pipetrain.model.layers import DecoderLayer, Embedding, EncoderLayer, EncoderNorm, Output
from pipetrain.model.pairs import Pairs
from pipetrain.planning.blocks import Block, Shape
from pipetrain.schema import ModelConfig


def transformer_blocks(
    config: ModelConfig, source_vocab: int, target_vocab: int, smoothing: float
) -> list[Block]:
    source, target = config.encoder_embed_dim, config.decoder_embed_dim
    tie = {"weight": "embedding"}
    source_tie = tie if config.share_all_embeddings else {}
    target_tie = tie if source_tie or config.share_decoder_input_output_embed else {}
    on_source = partial(Block, writes=("source",), shapes=partial(_shapes, "source_tokens", source))
    on_target = partial(Block, writes=("target",), shapes=partial(_shapes, "target_tokens", target))

    # Costs are multiplications per token.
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
        )
        for index in range(config.decoder_layers)
    ]
    return [
        on_source(
            "source_embedding",
            partial(Embedding, "source", source_vocab, source, config.dropout),
            shares=source_tie,
            kind="source embedding",
            cost=source,
        ),
        *encoder,
        on_source(
            "encoder_norm",
            partial(EncoderNorm, config),
            reads=("source",),
            writes=("memory",),
            kind="encoder norm",
            cost=source,
        ),
        on_target(
            "target_embedding",
            partial(Embedding, "target", target_vocab, target, config.dropout),
            shares=target_tie,
            kind="target embedding",
            cost=target,
        ),
        *decoder,
        Block(
            "output",
            partial(Output, config, target_vocab, smoothing),
            reads=("target",),
            writes=("loss", "nll_loss"),
            shares=target_tie,
            kind="output",
            cost=target * target_vocab,
        ),
    ]


def _shapes(tokens: str, width: int, pairs: Pairs) -> list[Shape]:
    return [(getattr(pairs, tokens), width)]
