"""Low-rank adaptation (Hu et al., 2021): a frozen matrix plus the product of two thin ones."""

from collections.abc import Sequence
from itertools import accumulate, compress, pairwise

import torch
from torch import Tensor, nn

from pipetrain import operators as ops


class LoRA(nn.Module):
    """The adapters of a matrix whose parts have `sizes` rows. Each adapted part has its own pair.

    The initial weights are loaded along with the model's.
    """

    def __init__(
        self,
        shape: Sequence[int],
        adapted: Sequence[bool],
        rank: int,
        alpha: float,
        sizes: Sequence[int],
    ) -> None:
        super().__init__()
        self.adapted, self.sizes = tuple(adapted), tuple(sizes)
        self.rank, self.scale = rank, alpha / rank
        up_sizes = tuple(compress(sizes, adapted))
        self.part_sizes = {"down": (rank,) * len(up_sizes), "up": up_sizes}
        outputs = compress(_slices(sizes), adapted)
        self.parts = tuple(map(ops.AdaptedPart, outputs, *map(_slices, self.part_sizes.values())))
        self.down = nn.Parameter(torch.empty(len(up_sizes) * rank, shape[1]))
        self.up = nn.Parameter(torch.empty(sum(up_sizes), rank))

    def adapters(self) -> ops.Adapters:
        return ops.Adapters(self.down, self.up, self.parts, self.scale)

    def merge(self, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Return the matrix that does what `weight` does with these values of the adapters."""
        merged = weight.to(up.dtype, copy=True)
        for part in self.parts:
            merged[part.outputs].addmm_(up[part.up], down[part.down], alpha=self.scale)
        return merged


def _slices(sizes: Sequence[int]) -> list[slice]:
    """Return the rows of parts of these sizes that are stacked."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
