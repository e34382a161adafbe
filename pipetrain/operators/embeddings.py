"""Looking up rows of an embedding table."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer
from pipetrain.operators.quantized import dequantize_rows
from pipetrain.runtime.quantized import QuantizedMatrix, Weight


@Operator
def embedding(indices: Tensor, table: Weight, padding_idx: int | None) -> Tensor:
    """Return the table's rows for a vector of indices. The row `padding_idx` gets no gradient."""
    if isinstance(table, QuantizedMatrix):
        return dequantize_rows(table, indices)
    return F.embedding(indices, table, padding_idx)


class AccumulatingEmbedding(FastFunction):
    """A lookup whose backward pass adds to the rows that were read, and touches no others."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.table, ctx.padding_idx = table, padding_idx
        return table.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, None]:
        (indices,) = ctx.saved_tensors
        if ctx.padding_idx is not None:
            grad_output = grad_output * (indices != ctx.padding_idx)[:, None]
        grad_buffer(ctx.table).index_add_(0, indices, grad_output)
        return None, None, None
