"""From a step's logits to log-probabilities, without ever holding those of a whole batch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pipetrain import kernels
from pipetrain.kernels.stepping import best_sums, log_softmax
from pipetrain.runtime.decoding import Logits

# Logits held at once: within the cache on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
# A large vocabulary's product is slow with few rows. It gets as many of these as fit in so much.
_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_LOGITS = 64, 256, 1 << 23


def log_probs_in_runs(
    logits: Logits, like: Tensor, vocab: int, temperature: float = 1.0
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of sentences, each with [sentences, K, vocab]. `like` is [B, K], on the device."""
    sentences, width = like.shape
    rows = max(_FEWEST_ROWS, min(_ENOUGH_ROWS, _MOST_LOGITS // vocab))
    runs = math.ceil(sentences / max(1, max(rows, _LOGITS[like.device.type] // vocab) // width))
    at_once = math.ceil(sentences / runs)
    for first in range(0, sentences, at_once):
        own = slice(first, first + at_once)
        values = logits(slice(own.start * width, own.stop * width))
        if temperature != 1:
            values = values.float() / temperature
        if kernels.takes(values):
            values = log_softmax(values)
        else:
            values = values.log_softmax(-1, dtype=torch.float32)
        if values.dim() == 3:  # As in fairseq, an ensemble has the mean of the probabilities.
            values = values.logsumexp(0).sub_(math.log(len(values)))
        yield own, values.view(-1, width, vocab)


def top_sums(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each sentence's best of the K * vocab sums, and their places. It may change `log_probs`."""
    if kernels.takes(log_probs):
        return best_sums(log_probs, scores, count)
    return top(log_probs.add_(scores[:, :, None]).flatten(1), count)


def top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows. It is slow, so a quick maximum first finds the groups worth searching."""
    rows, length = values.shape
    size = next(size for size in (64, 32, 16, 8, 1) if length % size == 0)
    if size == 1 or length < 4 * size * count:
        return values.topk(count)
    groups = values.view(rows, size, -1)  # A group is a column, so the maximum is vectorised.
    chosen = groups.amax(1).topk(count).indices
    best, places = groups.gather(2, chosen[:, None].expand(-1, size, -1)).flatten(1).topk(count)
    return best, places // count * groups.shape[2] + chosen.gather(1, places % count)
