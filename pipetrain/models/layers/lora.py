"""Low-rank adaptation (Hu et al., 2021): a frozen matrix plus the product of two thin ones."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor, nn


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
        self.down = nn.Parameter(torch.empty(len(up_sizes) * rank, shape[1]))
        self.up = nn.Parameter(torch.empty(sum(up_sizes), rank))

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        """Add the adapters' share to the frozen layer's `output` for x, in place."""
        down, up = self.down.to(x.dtype), self.block_diagonal(self.up).to(x.dtype)
        return output.addmm_(x @ down.T * self.scale, up.T)

    def block_diagonal(self, up: Tensor) -> Tensor:
        """Lay `up` out so that its product with `down` has the shape of the whole matrix."""
        if len(self.adapted) == 1:
            return up
        blocks = iter(up.split_with_sizes(self.part_sizes["up"]))
        layout = zip(self.adapted, self.sizes, strict=True)
        return torch.block_diag(
            *(next(blocks) if is_adapted else up.new_zeros(rows, 0) for is_adapted, rows in layout)
        )
