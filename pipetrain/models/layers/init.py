"""Making weights with their initial values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipetrain.models.layers.stack import Stack

BERT_STD = 0.02


def init_parameter(fill: Callable[[Tensor], object], *shape: int) -> nn.Parameter:
    """Return a new weight that `fill` has initialised. One on the meta device needs no values."""
    weight = torch.empty(shape)
    if not weight.is_meta:
        fill(weight)
    return nn.Parameter(weight)


def init_table(stack: Stack, rows: int, zero_row: int | None = None) -> nn.Parameter:
    """Return a new table of embeddings, in which `zero_row` starts as zeros."""

    def fill(table: Tensor) -> None:
        table.normal_(std=BERT_STD if stack.init == "bert" else stack.embed_dim**-0.5)
        if zero_row is not None:
            table[zero_row] = 0

    return init_parameter(fill, rows, stack.embed_dim)
