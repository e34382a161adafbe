"""Stepping parts of one shape together, so that a GPU gets a few large kernels.

A `_foreach_` operator joins a list of tensors in few kernels, but only if it need not broadcast or
reduce along a dimension. For that, parts of one shape are concatenated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pipetrain.optimizers.parts import PartGroup

_CPU_ELEMENTS = 1 << 21  # Larger batches would leave the cache.
_LEAST_GPU_ELEMENTS = 1 << 24
_GPU_BATCHES = 24  # A batch's temporaries then take about 2% of what training holds anyway.


class Batch:
    """Groups whose parts have one shape. A stack has all their parts along its first dimension."""

    def __init__(self, groups: Sequence[PartGroup]) -> None:
        self.weights = [group.weight for group in groups]
        self.gradients = [group.gradient for group in groups]
        self.part_shape = groups[0].weight.shape[1:]
        self._states = [group.state for group in groups]
        self._part_counts = [weight.shape[0] for weight in self.weights]

    def state(self, name: str) -> list[Tensor]:
        """Return each group's state tensor of this name."""
        return [state[name] for state in self._states]

    def split(self, stack: Tensor) -> list[Tensor]:
        """Return each group's view of a stack."""
        return list(torch.split_with_sizes(stack, self._part_counts))


def batch_limit(weights: Sequence[Tensor]) -> int:
    """Return how many elements of a lane's weights may be copied into one stack."""
    if weights[0].is_cpu:
        return _CPU_ELEMENTS
    return max(_LEAST_GPU_ELEMENTS, sum(map(Tensor.numel, weights)) // _GPU_BATCHES)


def make_batches(
    groups: Iterable[PartGroup], limit: int, size_of: Callable[[Tensor], int] = Tensor.numel
) -> Iterator[Batch]:
    """Yield batches whose weights' sizes add up to at most `limit`. A larger group stands alone."""
    by_shape = defaultdict(list)
    for group in groups:
        by_shape[group.weight.shape[1:]].append(group)
    for same_shape in by_shape.values():
        members: list[PartGroup] = []
        total = 0
        for group in same_shape:
            size = size_of(group.weight)
            if members and total + size > limit:
                yield Batch(members)
                members, total = [], 0
            members.append(group)
            total += size
        yield Batch(members)
