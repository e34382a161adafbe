"""Low-rank adaptation (Hu et al., 2021): a frozen matrix plus the product of two thin ones."""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor, nn

from pipetrain.models.layers.tape import gradient_of


class LoRA(nn.Module):
    """For a matrix that stacks equal parts, of which the `adapted` each get a pair of their own.

    Its first weights are loaded along with the model's.
    """

    def __init__(
        self,
        shape: Sequence[int],
        adapted: Sequence[bool],
        rank: int,
        alpha: float,
        sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.adapted, self.rank, self.scale = tuple(adapted), rank, alpha / rank
        self.stacked_parts = sum(adapted)
        self.sizes = tuple(sizes or [shape[0] // len(adapted)] * len(adapted))
        up_sizes = tuple(compress(self.sizes, adapted))
        self.part_sizes = {"down": (rank,) * len(up_sizes), "up": up_sizes}
        self.down = nn.Parameter(torch.empty(sum(adapted) * rank, shape[1]))
        self.up = nn.Parameter(torch.empty(sum(up_sizes), rank))

    def forward(self, x: Tensor, projected: Tensor) -> Callable[[Tensor, Tensor | None], None]:
        """Adds to `projected`. Its pull takes the gradients of that and of x, and adds to x's."""
        down, up = self.down.to(x.dtype), self.spread(self.up).to(x.dtype)
        thin = (x @ down.T).mul_(self.scale)
        projected.addmm_(thin, up.T)

        def pull(slopes: Tensor, of_x: Tensor | None) -> None:
            of_thin = (slopes @ up).mul_(self.scale)
            if of_x is not None:
                of_x.addmm_(of_thin, down)
            if self.down.requires_grad:
                gradient_of(self.down).add_(of_thin.T @ x)
            if self.up.requires_grad:
                parts = compress(slopes.split(list(self.sizes), 1), self.adapted)
                count = self.stacked_parts
                ups = gradient_of(self.up).split(list(self.part_sizes["up"]))
                own = zip(ups, thin.chunk(count, 1), strict=True)
                for (gradient, inputs), part in zip(own, parts, strict=True):
                    gradient.add_(part.T @ inputs)

        return pull

    def spread(self, up: Tensor) -> Tensor:
        """`up` laid out so that its product with `down` has the whole matrix's shape."""
        if len(self.adapted) == 1:
            return up
        parts = list(up.split(list(self.part_sizes["up"])))
        layout = zip(self.adapted, self.sizes, strict=True)
        return torch.block_diag(*(parts.pop(0) if a else up.new_zeros(n, 0) for a, n in layout))
