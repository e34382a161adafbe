"""The rows of new tokens, trained beside a table of embeddings that is frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipetrain import operators as ops


class NewRows(nn.Module):
    """Stands in for the table's rows `ids`, which are sorted.

    As a weight of its own, it needs no gradient or optimiser state for the whole table, and no
    optimiser can touch the other rows. Its initial values are loaded along with the model's.
    """

    def __init__(self, ids: Sequence[int], embed_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(ids), embed_dim))
        # A parameter rather than a buffer, so that it is tied and loaded as the weight is.
        self.ids = nn.Parameter(torch.tensor(ids), requires_grad=False)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Return `embedded`, which the table gave for `tokens`, with the new tokens' own rows."""
        rows = torch.searchsorted(self.ids, tokens.contiguous()).clamp_(max=len(self.ids) - 1)
        is_new = self.ids[rows] == tokens
        return torch.where(is_new[:, None], ops.embedding(rows, self.weight, None), embedded)
