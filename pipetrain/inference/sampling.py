"""Sampling tokens, so that a sentence's samples depend on nothing but its seed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.decoding import grouped_topk
from pipetrain.runtime.transfers import to_device
from pipetrain.schema import GenerationConfig

MBR_EPSILON = 0.05
"""--mbr draws no token that is less likely, unless top-k or top-p says what to draw from."""
_USUAL_NUCLEUS = 32  # Tokens. Sorting a whole vocabulary takes longer than the model's step.
_SORTED_AT_ONCE = 1 << 23  # On a GPU. Sorting takes several times the memory of the logits.


class Sampler:
    """Samples by an exponential race: each choice takes a random time, at its probability's rate.

    Batches round differently, and that changes a race only when it is a dead heat. One uniform
    number against the cumulative sum would meet a shifted border at every token of the vocabulary.
    A race among groups of tokens, and one within the winner, need few random numbers.
    """

    def __init__(self, config: GenerationConfig, seeds: Sequence[int]) -> None:
        self._top_k, self._top_p = config.sampling_topk, config.sampling_topp
        self._epsilon = MBR_EPSILON if config.mbr and max(self._top_k, self._top_p) <= 0 else 0
        self._generators = [np.random.default_rng(seed) for seed in seeds]

    def sample(self, log_probs: Tensor, sentences: Sequence[int]) -> Tensor:
        """Return a token for each row, as [sentences, 1]. The probabilities need not sum to 1."""
        rows, vocab = log_probs.shape
        top_k = min(self._top_k, vocab) if self._top_k > 0 else vocab
        if 0 < self._top_p < 1:
            log_probs = _keep_nucleus(log_probs, top_k, self._top_p)
        elif top_k < vocab:
            log_probs = _keep_likeliest(log_probs, top_k, top_k, math.inf)
        probabilities = log_probs.softmax(1)
        if self._epsilon:  # The likeliest token stays in any case.
            least = probabilities.amax(1, keepdim=True).clamp_(max=self._epsilon)
            probabilities.masked_fill_(probabilities < least, 0)
        side = math.isqrt(vocab - 1) + 1
        square = F.pad(probabilities, (0, side * side - vocab)).view(rows, side, side)
        noise = np.stack([self._generators[s].standard_exponential((2, side)) for s in sentences])
        noise = noise.astype(np.float32).clip(min=np.finfo(np.float32).tiny)
        times = to_device(noise, square.device)
        group = (square.sum(2) / times[:, 0]).argmax(1)
        within = (square[torch.arange(rows, device=group.device), group] / times[:, 1]).argmax(1)
        return within.add_(group, alpha=side)[:, None]


def _keep_nucleus(log_probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep each row's nucleus. A GPU sorts all `top_k`, since asking for more would be a wait."""
    if log_probs.is_cpu:
        return _keep_likeliest(log_probs, min(_USUAL_NUCLEUS, top_k), top_k, top_p)
    parts = log_probs.split(max(1, _SORTED_AT_ONCE // top_k))
    kept = [_keep_likeliest(part, top_k, top_k, top_p) for part in parts]
    return torch.cat(kept) if len(kept) > 1 else kept[0]


def _keep_likeliest(log_probs: Tensor, count: int, top_k: int, top_p: float) -> Tensor:
    """Keep each row's likeliest tokens, until they are `top_k` or have the probability `top_p`.

    Only the first `count` are sorted, and more only for the rows that need them.
    """
    best, tokens = grouped_topk(log_probs, count)
    sums = best.exp().cumsum(1)
    best[:, 1:].masked_fill_(sums[:, :-1] >= top_p, -torch.inf)
    kept = torch.full_like(log_probs, -torch.inf).scatter_(1, tokens, best)
    if count < top_k and (short := sums[:, -1] < top_p).any():
        kept[short] = _keep_likeliest(log_probs[short], min(16 * count, top_k), top_k, top_p)
    return kept
