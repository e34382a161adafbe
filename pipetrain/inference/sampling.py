"""Drawing tokens, so that a sentence's draws depend on nothing but its seed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.inference.probabilities import top
from pipetrain.schema import GenerationConfig

_USUAL_NUCLEUS = 32  # Tokens. Sorting a whole vocabulary takes longer than the model's step.


class Sampler:
    """A draw is a race: each choice takes an exponential time, at the rate of its probability.

    Batches round differently, and that changes a race only when it is a dead heat. One uniform
    number against the cumulative sum would meet a shifted border at every token of the vocabulary.
    A race among groups of tokens, and one within the winner, need few random numbers.
    """

    def __init__(self, config: GenerationConfig, seeds: Sequence[int]) -> None:
        self._most, self._mass = config.sampling_topk, config.sampling_topp
        self._generators = [np.random.default_rng(seed) for seed in seeds]

    def draw(self, log_probs: Tensor, sentences: Sequence[int]) -> Tensor:
        """[sentences, 1], from [sentences, vocab]. Banned tokens may be missing from the sum."""
        rows, vocab = log_probs.shape
        most = min(self._most, vocab) if self._most > 0 else vocab
        if 0 < self._mass < 1:
            log_probs = _likeliest(log_probs, min(_USUAL_NUCLEUS, most), most, self._mass)
        elif most < vocab:
            log_probs = _likeliest(log_probs, most, most, math.inf)
        side = math.isqrt(vocab - 1) + 1
        square = F.pad(log_probs.softmax(1), (0, side * side - vocab)).view(rows, side, side)
        drawn = np.stack([self._generators[s].standard_exponential((2, side)) for s in sentences])
        times = torch.from_numpy(drawn).to(square).clamp_(min=torch.finfo(square.dtype).tiny)
        group = (square.sum(2) / times[:, 0]).argmax(1)
        within = (square[torch.arange(rows), group] / times[:, 1]).argmax(1)
        return (group * side + within)[:, None]


def _likeliest(log_probs: Tensor, count: int, most: int, mass: float) -> Tensor:
    """Only a row's first tokens, until they have the `mass` or are `most`. It tries `count`."""
    best, tokens = top(log_probs, count)
    sums = best.exp().cumsum(1)
    best[:, 1:].masked_fill_(sums[:, :-1] >= mass, -torch.inf)
    kept = torch.full_like(log_probs, -torch.inf).scatter_(1, tokens, best)
    if count < most and (short := sums[:, -1] < mass).any():
        kept[short] = _likeliest(log_probs[short], min(16 * count, most), most, mass)
    return kept
