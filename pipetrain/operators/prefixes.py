"""Giving every sentence a copy of the rows that all of them begin with."""

from typing import Any, NamedTuple

from torch import Tensor

from pipetrain.operators.dispatch import FastFunction, Operator


class SharedPrefix(NamedTuple):
    """Where N rows go, of which the first `length` are repeated."""

    length: int
    index: Tensor  # type: ignore[assignment]
    """The row that each row of the result is a copy of."""
    rows: Tensor
    """[N], where each row first lies in the result."""
    prefix_rows: Tensor
    """[copies * length], where the further copies of the prefix lie."""


@Operator
def repeat_prefix(x: Tensor, layout: SharedPrefix) -> Tensor:
    """Return the rows of x, with its first `layout.length` repeated for each sentence."""
    return x.index_select(0, layout.index)


class GatheringRepeatPrefix(FastFunction):
    """Gathers in the backward pass too. A GPU would scatter with sums in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: SharedPrefix) -> Tensor:
        ctx.layout = layout
        return x.index_select(0, layout.index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        length, _, rows, prefix_rows = ctx.layout
        grad_x = grad_output.index_select(0, rows)
        if len(prefix_rows):
            copies = grad_output.index_select(0, prefix_rows).unflatten(0, (-1, length))
            grad_x[:length].add_(copies.sum(0))
        return grad_x, None
