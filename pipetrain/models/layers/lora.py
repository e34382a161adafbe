"""Low-rank adaptation (Hu et al., 2021): a frozen matrix plus the product of two thin ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class LoRA(nn.Module):
    """For a matrix that stacks equal parts, of which the `adapted` each get a pair of their own.

    Its first weights are loaded along with the model's.
    """

    def __init__(
        self, shape: Sequence[int], adapted: Sequence[bool], rank: int, alpha: float
    ) -> None:
        super().__init__()
        self.adapted, self.rank, self.scale = tuple(adapted), rank, alpha / rank
        self.stacked_parts = sum(adapted)
        self.down = nn.Parameter(torch.empty(sum(adapted) * rank, shape[1]))
        self.up = nn.Parameter(torch.empty(sum(adapted) * shape[0] // len(adapted), rank))

    def forward(self, x: Tensor, projected: Tensor) -> Tensor:
        up = self.spread(self.up).to(x.dtype)
        return torch.addmm(projected, x @ self.down.to(x.dtype).T, up.T, alpha=self.scale)

    def spread(self, up: Tensor) -> Tensor:
        """`up` laid out so that its product with `down` has the whole matrix's shape."""
        if len(self.adapted) == 1:
            return up
        parts = list(up.chunk(sum(self.adapted)))
        nothing = parts[0][:, :0]
        return torch.block_diag(*(parts.pop(0) if own else nothing for own in self.adapted))
