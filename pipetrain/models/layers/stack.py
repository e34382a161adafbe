"""The options that tell one family's layers from another's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The options of the encoder's or the decoder's stack of layers."""

    is_decoder: bool
    layers: int
    embed_dim: int
    encoder_dim: int
    """The width of the encoder's output, to which a decoder attends."""
    heads: int
    key_value_heads: int
    """Fewer than `heads` for grouped-query attention."""
    head_dim: int
    ffn_dim: int
    activation: str
    gated: bool = False
    """Whether the activation multiplies a second projection, as in a GLU."""
    bias: bool = True
    scaled_scores: bool = True
    """Whether attention divides its scores by the square root of `head_dim`."""

    pre_norm: bool
    final_norm: bool
    embedding_norm: bool
    rms_norm: bool = False
    norm_eps: float = 1e-5

    embedding_scale: float
    positions: str
    """`sinusoids`, `marian` (other sinusoids), `learned` or `relative`."""
    first_position: int = 2
    """The number of a sentence's first position. fairseq counts from just after its <pad>."""
    learned_positions: int
    relative_buckets: int = 0
    relative_max_distance: int = 0
    output_scale: float = 1.0
    output_bias: bool = False
    """Whether the logits have a bias, which is never trained."""

    dropout: float
    attention_dropout: float
    activation_dropout: float
    final_dropout: float = 0.0
    layerdrop: float

    init: str = "fairseq"
    """`fairseq`; `xavier`, as its pipeline architectures start; or `bert`, as its BART does."""
