"""The operators that layers are written in. Each has a plain torch reference and faster forms.

Calling an operator runs the first form in `table.py` that accepts the arguments, or else the
reference. All forms take part in autograd, so operators and plain torch code mix freely.
"""

from pipetrain.operators import table
from pipetrain.operators.activations import activation, gated_activation
from pipetrain.operators.adapters import AdaptedPart, Adapters, adapted_linear
from pipetrain.operators.attentions import AttentionOptions, attention
from pipetrain.operators.decoding import (
    cached_attention,
    log_softmax,
    top_candidates,
    top_continuations,
)
from pipetrain.operators.decoding_products import LinearInput, Normalized, decoding_linear
from pipetrain.operators.dropouts import DropoutMask, dropout
from pipetrain.operators.embeddings import embedding
from pipetrain.operators.linears import linear
from pipetrain.operators.losses import cross_entropy
from pipetrain.operators.norms import head_norm, layer_norm
from pipetrain.operators.packing import Packed
from pipetrain.operators.prefixes import SharedPrefix, repeat_prefix
from pipetrain.operators.projection import Projection, label_log_probs, projected_loss
from pipetrain.operators.rotations import rotary

table.install()

__all__ = [
    "AdaptedPart",
    "Adapters",
    "AttentionOptions",
    "DropoutMask",
    "LinearInput",
    "Normalized",
    "Packed",
    "Projection",
    "SharedPrefix",
    "activation",
    "adapted_linear",
    "attention",
    "cached_attention",
    "cross_entropy",
    "decoding_linear",
    "dropout",
    "embedding",
    "gated_activation",
    "head_norm",
    "label_log_probs",
    "layer_norm",
    "linear",
    "log_softmax",
    "projected_loss",
    "repeat_prefix",
    "rotary",
    "top_candidates",
    "top_continuations",
]
