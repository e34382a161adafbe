"""All that tells one family's layers from another's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "gelu": F.gelu,
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "relu_squared": lambda x: x.relu_().square(),
    "swish": F.silu,
    "tanh": torch.tanh_,
    "linear": lambda x: x,
}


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

    def norm(self, wanted: bool = True) -> nn.Module:
        kind = nn.RMSNorm if self.rms_norm else nn.LayerNorm
        return kind(self.width, eps=self.norm_eps) if wanted else nn.Identity()
