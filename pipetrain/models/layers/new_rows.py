"""The rows of new tokens, trained beside a table of embeddings that is frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.models.layers.tape import gradient_of
from pipetrain.runtime.context import Context


class NewRows(nn.Module):
    """Stands in for the table's rows `ids`, which are sorted.

    As a weight of its own, it needs no gradient or optimiser state for the whole table, and no
    optimiser can touch the other rows. Its first values are loaded along with the model's.
    """

    def __init__(self, ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(ids), width))
        # A parameter rather than a buffer, so that it is tied and loaded as the weight is.
        self.ids = nn.Parameter(torch.tensor(ids), requires_grad=False)

    def embed(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Return `embedded`, which the table gave for `tokens`, with these rows in it."""
        rows, is_new = self._look_up(tokens)
        return torch.where(is_new, self.weight.index_select(0, rows), embedded)

    def embed_backward(self, tokens: Tensor, grad_output: Tensor) -> Tensor:
        """Add to the rows' gradient, and return the part of `grad_output` that is the table's."""
        rows, is_new = self._look_up(tokens)
        gradient_of(self.weight).index_add_(0, rows, grad_output * is_new)
        return grad_output * ~is_new

    def project(self, context: Context, x: Tensor, logits: Tensor, bias: Tensor | None) -> Tensor:
        """Overwrite the new tokens' columns of `logits`, which the table gave for `x`."""
        bias = None if bias is None else bias[self.ids]
        return logits.index_copy_(1, self.ids, F.linear(x, context.cast(self.weight), bias))

    def project_backward(self, context: Context, x: Tensor, grad_logits: Tensor) -> Tensor:
        """Add to the rows' gradient, and return their part of the gradient of `x`.

        The new tokens' columns of `grad_logits` are zeroed, which leaves the table's part.
        """
        grad_new = grad_logits.index_select(1, self.ids)
        grad_logits.index_fill_(1, self.ids, 0)
        gradient_of(self.weight).add_(grad_new.T @ x)
        return grad_new @ context.cast(self.weight)

    def _look_up(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row for each token, and a column that says whether the row is that token's."""
        rows = torch.searchsorted(self.ids, tokens.contiguous()).clamp_(max=len(self.ids) - 1)
        return rows, (self.ids[rows] == tokens)[:, None]
