"""All that tells one family's layers from another's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The encoder or the decoder."""

    is_decoder: bool
    layers: int
    width: int
    source_width: int
    heads: int
    head_width: int
    hidden: int
    activation: str
    gated: bool = False
    """The activation multiplies a second projection."""
    bias: bool = True
    scaled_scores: bool = True

    pre_norm: bool
    final_norm: bool
    embedding_norm: bool
    rms_norm: bool = False
    norm_eps: float = 1e-5

    embedding_scale: float
    positions: str
    """`sinusoids`, `marian` (other sinusoids), `learned` or `relative`."""
    first_position: int = 2
    """fairseq counts from just after its padding index."""
    learned_positions: int
    buckets: int = 0
    max_distance: int = 0
    """These two are for relative positions."""
    output_scale: float = 1.0
    output_bias: bool = False
    """On the logits. It is never trained."""

    dropout: float
    attention_dropout: float
    activation_dropout: float
    final_dropout: float = 0.0
    layerdrop: float

    first_weights: str = "fairseq"
    """`fairseq`; `xavier`, as its pipeline architectures draw them; or `bert`, as its BART does."""
