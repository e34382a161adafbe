"""The options that tell one family's layers from another's."""

from dataclasses import dataclass

from pipetrain.models.layers.rotary import Rotary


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
    biased: tuple[str, ...] = ()
    """The projections that have a bias even without `bias`, such as `q`."""
    score_scale: float | None = None
    """What attention multiplies its scores by, if not by 1 over the square root of `head_dim`."""
    score_cap: float = 0.0
    """If not 0, attention's scores are squashed by a tanh to within so much of 0."""
    window: int = 0
    """If not 0, a token attends to only so many, itself included."""
    drops_prompt: bool = False
    """Whether the layer drops the rows that predict no label, once they have served as keys."""

    pre_norm: bool
    final_norm: bool
    embedding_norm: bool
    rms_norm: bool = False
    norm_eps: float = 1e-5
    zero_centered_norm: bool = False
    """Whether norms scale by 1 + their weight."""
    branch_norms: bool = False
    """Whether each sublayer's output has a norm too, before it is added."""
    head_norm: str = ""
    """Queries and keys may have a norm for each head, `before` or `after` their rotation."""

    embedding_scale: float
    positions: str
    """`sinusoids`, `marian` (other sinusoids), `learned`, `relative` or `rotary`."""
    rotary: Rotary | None = None
    first_position: int = 2
    """The number of a sentence's first position. fairseq counts from just after its <pad>."""
    learned_positions: int
    relative_buckets: int = 0
    relative_max_distance: int = 0
    output_scale: float = 1.0
    output_bias: bool = False
    """Whether the logits have a bias, which is never trained."""
    output_cap: float = 0.0
    """As `score_cap`, for the logits."""

    dropout: float
    attention_dropout: float
    activation_dropout: float
    final_dropout: float = 0.0
    layerdrop: float

    init: str = "fairseq"
    """`fairseq`; `xavier`, as its pipeline architectures start; or `bert`, as its BART does."""
