"""From a step's logits to log-probabilities, without ever holding those of a whole batch."""

import math
from collections.abc import Iterator

from torch import Tensor

from pipetrain import operators as ops
from pipetrain.operators.losses import LOGITS_AT_ONCE
from pipetrain.runtime.decoding import Logits

# A large vocabulary's output product is slow with few rows. A slice therefore gets as many rows as
# fit in _MAX_LOGITS, between _MIN_ROWS and _ENOUGH_ROWS.
_MIN_ROWS, _ENOUGH_ROWS, _MAX_LOGITS = 64, 256, 1 << 23


def rows_at_once(vocab: int, kind: str) -> int:
    """Return the hypotheses whose logits a device of this kind computes together."""
    rows = max(_MIN_ROWS, min(_ENOUGH_ROWS, _MAX_LOGITS // vocab))
    return max(rows, LOGITS_AT_ONCE[kind] // vocab)


def sliced_logits(
    logits: Logits, like: Tensor, vocab: int, temperature: float = 1.0
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the B sentences, each with what `logits` gives. `like` is [B, K]."""
    (sentences, beam), rows = like.shape, rows_at_once(vocab, like.device.type)
    at_once = math.ceil(sentences / math.ceil(sentences / max(1, rows // beam)))
    for first in range(0, sentences, at_once):
        values = logits(slice(first * beam, (first + at_once) * beam))
        if temperature != 1:
            values = values.float() / temperature
        yield slice(first, first + at_once), values


def to_log_probs(logits: Tensor) -> Tensor:
    """Return [rows, vocab] from the logits of a model or an ensemble, which may be overwritten."""
    values = ops.log_softmax(logits)
    if values.dim() == 3:  # As in fairseq, an ensemble has the mean of the probabilities.
        values = values.logsumexp(0).sub_(math.log(len(values)))
    return values
