"""The keys for a model's architecture, and for the part of it that is trained."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass
from typing import Any

from pipetrain.schema.option import Tag, option
from pipetrain.schema.origin import HuggingFaceDetails, Origin

MAX_LAYERS = 4096
MAX_WIDTH = 2**20

LORA_TARGETS = ("q", "k", "v", "out", "ffn_in", "ffn_out")
_ACTIVATIONS = [
    *("relu", "gelu", "gelu_accurate", "gelu_fast"),
    *("relu_squared", "swish", "tanh", "linear"),
]


def _dropout(default: float, help: str, flags: list[str] | None = None) -> Any:
    """Declare a key for a rate of dropout."""
    return option(default, help, Tag.DROPOUT | Tag.SAME_WEIGHTS, flags=flags, low=0, high=0.99)


def _max_positions(help: str) -> Any:
    """Declare a key for the length of the longest sentence on one side."""
    tags = Tag.MAX_POSITIONS | Tag.SAME_WEIGHTS | Tag.TOLERATED
    return option(1024, help, tags, low=2, high=65536)


@dataclass
class ModelConfig:
    """Model"""

    arch: str = option(
        "transformer",
        "named set of sizes, such as transformer_iwslt_de_en",
        Tag.SAME_WEIGHTS,
        flags=["-a", "--arch"],
    )
    factory: str | None = option(
        None,
        "module:function or file.py:function that returns your own blocks",
        Tag.PATH | Tag.SAME_WEIGHTS | Tag.NOT_INHERITED | Tag.INFERENCE,
        flags=["--model-factory"],
    )
    encoder_layers: int = option(6, "encoder depth", low=1, high=MAX_LAYERS)
    encoder_embed_dim: int = option(512, "encoder width", low=4, high=MAX_WIDTH)
    encoder_ffn_embed_dim: int = option(2048, "encoder feed-forward width", low=1, high=MAX_WIDTH)
    encoder_attention_heads: int = option(8, "encoder heads", low=1)
    encoder_normalize_before: bool = option(False, "pre-norm encoder")
    decoder_layers: int = option(6, "decoder depth", low=1, high=MAX_LAYERS)
    decoder_embed_dim: int = option(512, "decoder width", low=4, high=MAX_WIDTH)
    decoder_ffn_embed_dim: int = option(2048, "decoder feed-forward width", low=1, high=MAX_WIDTH)
    decoder_attention_heads: int = option(8, "decoder heads", low=1)
    decoder_normalize_before: bool = option(False, "pre-norm decoder")
    no_decoder_final_norm: bool = option(False, "no norm after a pre-norm decoder's last layer")
    encoder_learned_pos: bool = option(False, "learn the source's positions")
    decoder_learned_pos: bool = option(False, "learn the target's positions")
    layernorm_embedding: bool = option(False, "a norm after each embedding")
    no_scale_embedding: bool = option(False, "do not multiply embeddings by the root of the width")
    activation_fn: str = option("relu", "feed-forward activation", choices=_ACTIVATIONS)
    dropout: float = _dropout(0.1, "dropout of embeddings and sublayer outputs")
    attention_dropout: float = _dropout(0.0, "dropout of attention weights")
    activation_dropout: float = _dropout(
        0.0, "dropout inside the feed-forward layers", ["--activation-dropout", "--relu-dropout"]
    )
    encoder_layerdrop: float = _dropout(0.0, "chance that a chunk skips an encoder layer")
    decoder_layerdrop: float = _dropout(0.0, "chance that a chunk skips a decoder layer")
    share_decoder_input_output_embed: bool = option(
        False, "tie the output to the target embedding", Tag.FROM_WEIGHTS
    )
    share_all_embeddings: bool = option(
        False, "tie both embeddings and the output", Tag.FROM_WEIGHTS
    )
    max_source_positions: int = _max_positions("longest source, in tokens")
    max_target_positions: int = _max_positions("longest target, in tokens")
    pretrained: str | None = option(
        None,
        "the rest of a Hugging Face model's architecture, as JSON; it comes with the model",
        Tag.FROM_WEIGHTS,
        flags=[],
    )
    freeze: list[str] | None = option(
        None,
        "weights not to train: encoder, decoder, embeddings, or names such as decoder.0",
        Tag.TUNING,
    )
    lora_rank: int = option(
        0,
        "train adapters of this rank, and no other weight; 0 for none",
        Tag.TUNING,
        low=0,
        high=MAX_WIDTH,
    )
    lora_alpha: float | None = option(
        None, "adapters count alpha / rank times; twice the rank by default", Tag.TUNING, above=0
    )
    lora_targets: list[str] = option(
        list(LORA_TARGETS), "the matrices that get adapters, in every layer", Tag.TUNING
    )
    quantize: str = option(
        "none",
        "hold frozen matrices in 8 or 4 bits; in decoding, all matrices, by default as trained",
        Tag.TUNING | Tag.SAME_WEIGHTS | Tag.INFERENCE,
        choices=["none", "int8", "nf4"],
    )

    @property
    def is_quantized(self) -> bool:
        return self.quantize != "none"

    @property
    def origin(self) -> Origin:
        """Return where the architecture comes from: `pretrained` and `factory` in typed form."""
        details = HuggingFaceDetails.parse(self.pretrained) if self.pretrained else None
        return Origin(details, self.factory or None)
