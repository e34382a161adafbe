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
        self, shape: Sequence[int], adapted: Sequence[bool], rank: int, alpha: float
    ) -> None:
        super().__init__()
        self.adapted, self.rank, self.scale = tuple(adapted), rank, alpha / rank
        self.stacked_parts = sum(adapted)
        self.down = nn.Parameter(torch.empty(sum(adapted) * rank, shape[1]))
        self.up = nn.Parameter(torch.empty(sum(adapted) * shape[0] // len(adapted), rank))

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
                parts = compress(slopes.chunk(len(self.adapted), 1), self.adapted)
                count = self.stacked_parts
                own = zip(gradient_of(self.up).chunk(count), thin.chunk(count, 1), strict=True)
                for (gradient, inputs), part in zip(own, parts, strict=True):
                    gradient.add_(part.T @ inputs)

        return pull

    def spread(self, up: Tensor) -> Tensor:
        """`up` laid out so that its product with `down` has the whole matrix's shape."""
        if len(self.adapted) == 1:
            return up
        parts = list(up.chunk(sum(self.adapted)))
        nothing = parts[0][:, :0]
        return torch.block_diag(*(parts.pop(0) if own else nothing for own in self.adapted))
