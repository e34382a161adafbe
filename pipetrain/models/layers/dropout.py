"""Dropout as a layer."""

from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.runtime.context import Context


class Dropout(nn.Module):
    """Dropout that is seeded by the context, so that a recomputation drops the same elements."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.threshold = ops.DropoutMask.threshold_for(rate)

    def forward(self, context: Context, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `residual + dropout(x)`, or `dropout(x)` without a residual."""
        if (mask := self.next_mask(context)) is None:
            return x if residual is None else residual + x
        return ops.dropout(x, mask, residual)

    def next_mask(self, context: Context) -> ops.DropoutMask | None:
        """Return a new mask, or None if nothing is to be dropped."""
        if self.training and self.threshold:
            return ops.DropoutMask(context.next_seed(), self.threshold)
        return None
