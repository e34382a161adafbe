"""The keys and values that a decoder layer keeps from token to token."""

from dataclasses import dataclass

from torch import Tensor

from pipetrain.runtime.decoding import Step

_BLOCK = 8  # Steps for which a history grows at once.


def remaining(cache: Tensor, step: Step) -> Tensor:
    """The rows of the step's sentences. Only those that fill a finished one's place are copied."""
    if step.moves is not None:
        cache[step.moves[0]] = cache[step.moves[1]]
    return cache[: len(step.ancestors)]


class History:
    """Every token that a sentence's beam has tried, in the order in which they came.

    Hypotheses are never reordered here: each attends to its own ancestors through a mask.
    """

    def __init__(self) -> None:
        self._kept: Tensor | None = None  # [B, 2, heads, room, d / heads]

    def extend(self, new: Tensor, step: Step) -> Tensor:
        """From [B, 2, heads, K, d / heads] to the same with all S tokens in the place of K."""
        width, length = step.ancestors.shape[1:]
        kept, used = self._kept, length - width
        if kept is not None:
            remaining(kept[:, :, :, :used], step)
            kept = kept[: len(new)]
        if kept is None or kept.shape[3] < length:
            grown = new.new_empty(*new.shape[:3], used + _BLOCK * width, new.shape[4])
            if kept is not None:
                grown[:, :, :, :used] = kept[:, :, :, :used]
            kept = grown
        kept[:, :, :, used:length] = new
        self._kept = kept
        return kept[:, :, :, :length]


@dataclass
class Memory:
    """The keys and values of B source sentences, which all hypotheses of a sentence share."""

    key: Tensor
    value: Tensor
    mask: Tensor | None

    def follow(self, step: Step) -> None:
        self.key, self.value = remaining(self.key, step), remaining(self.value, step)
        if self.mask is not None:
            self.mask = remaining(self.mask, step)
