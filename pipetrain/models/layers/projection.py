"""From the decoder's output to the loss, without ever holding all the logits."""

import math

import torch
from torch import Tensor

from pipetrain.models.layers.new_rows import NewRows
from pipetrain.models.layers.products import add_product, project, project_back
from pipetrain.models.layers.tape import gradient_of
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.context import Context

# Logits that the objective gets at once: within the cache on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_ROWS = 256  # Fewer make the matrix products slow. In 16 bits, twice as many take no more room.


def logits_of(
    context: Context, x: Tensor, weight: Tensor, bias: Tensor | None, new_rows: NewRows | None
) -> Tensor:
    """Return `x @ weight.T + bias`, with `new_rows` in the place of some of the weight's."""
    logits = project(x, weight, bias)
    return logits if new_rows is None else new_rows.project(context, x, logits, bias)


def projected_sums(
    context: Context,
    x: Tensor,
    weight: Tensor,
    objective: Objective,
    bias: Tensor | None = None,
    new_rows: NewRows | None = None,
) -> Tensor:
    """The objective's sums for the logits `x @ weight.T + bias`. They have no autograd graph.

    With gradients on, each slice is differentiated while its logits are at hand, for the loss's
    weight in the context. The backward pass then starts from `x`.
    """
    is_trained = weight.requires_grad or new_rows is not None
    wanted = torch.is_grad_enabled() and (x.requires_grad or is_trained)
    loss_weight = context.backward.loss_weight if wanted else None
    cast, views = context.cast(weight), context.data.views
    at_once = max(views, _LOGITS["cpu" if x.is_cpu else "cuda"] // len(weight))
    slices = math.ceil(len(x) / max(at_once, _MIN_ROWS * (2 if cast.itemsize == 2 else 1)))
    sums, gradients = [], []
    with torch.no_grad():
        rows = x.to(cast.dtype).unflatten(0, (views, -1)).chunk(slices, 1)
        labels = context.data.labels.view(views, -1).chunk(slices, 1)
        for part, right in zip(rows, labels, strict=True):
            # As matrices: torch would copy a bf16 weight for a batched product.
            inputs = part.flatten(0, 1)
            logits = logits_of(context, inputs, cast, context.cast(bias), new_rows)
            by_view = logits.unflatten(0, (views, -1))
            sums += _differentiate(objective, by_view, right, loss_weight, at_once)
            # The slopes now stand in the place of the logits.
            through_new_rows = None
            if wanted and new_rows is not None:
                through_new_rows = new_rows.project_backward(context, inputs, logits)
            if wanted and weight.requires_grad:
                add_product(gradient_of(weight), logits, inputs)
            if wanted and x.requires_grad:
                grad_inputs = project_back(logits, cast)
                if through_new_rows is not None:
                    grad_inputs += through_new_rows
                gradients.append(grad_inputs.view_as(part))
    if gradients:
        context.backward.roots.append((x, torch.cat(gradients, 1).flatten(0, 1).to(x.dtype)))
    return torch.stack(sums).sum(0, dtype=torch.float64)


def _differentiate(
    objective: Objective, logits: Tensor, labels: Tensor, weight: float | None, at_once: int
) -> list[Tensor]:
    """The sums of each piece of `at_once` rows. Given a weight, the logits become their slopes."""
    if objective.has_kernel(logits):
        return [objective.sums_and_slopes(logits, labels, weight)[0]]
    pieces, sums = math.ceil(labels.numel() / at_once), []
    for piece, own in zip(logits.chunk(pieces, 1), labels.chunk(pieces, 1), strict=True):
        precise = piece.to(torch.promote_types(piece.dtype, torch.float32)).detach()
        found, slopes = objective.sums_and_slopes(precise, own, weight)
        sums.append(found)
        if slopes is not None:
            piece.copy_(slopes)
    return sums
