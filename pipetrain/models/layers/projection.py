"""From the decoder's output to the loss, without ever holding all the logits."""

import torch
from torch import Tensor

from pipetrain.models.layers.linear import add_gradients
from pipetrain.models.layers.products import project
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.context import Context

# Logits held at once: within the cache on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_ROWS = 256  # Fewer make the matrix products slow.


def projected_sums(
    context: Context, x: Tensor, weight: Tensor, objective: Objective, bias: Tensor | None = None
) -> Tensor:
    """The objective's sums for the logits `x @ weight.T + bias`. They have no autograd graph.

    With gradients on, each slice is differentiated while its logits are at hand, for the loss's
    weight in the context. The backward pass then starts from `x`.
    """
    wanted = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    loss_weight = context.backward.loss_weight if wanted else None
    cast, views = context.cast(weight), objective.views
    slices = max(
        1, round(len(x) / max(_MIN_ROWS, _LOGITS["cpu" if x.is_cpu else "cuda"] // len(weight)))
    )
    sums, gradients = [], []
    with torch.no_grad():
        rows = x.to(cast.dtype).unflatten(0, (views, -1)).chunk(slices, 1)
        labels = context.data.labels.view(views, -1).chunk(slices, 1)
        for part, right in zip(rows, labels, strict=True):
            # As matrices: torch would copy a bf16 weight for a batched product.
            inputs = part.flatten(0, 1)
            logits = project(inputs, cast, context.cast(bias)).unflatten(0, (views, -1))
            logits = logits.to(torch.promote_types(weight.dtype, torch.float32))
            found, slopes = objective.sums_and_slopes(logits, right, loss_weight)
            sums.append(found)
            if slopes is not None:
                slopes = slopes.to(cast.dtype).flatten(0, 1)
                add_gradients(weight, None, slopes, inputs if weight.requires_grad else None)
                if x.requires_grad:
                    gradients.append(project(slopes, cast.T).view_as(part))
    if gradients:
        context.backward.roots.append((x, torch.cat(gradients, 1).flatten(0, 1).to(x.dtype)))
    return torch.stack(sums).sum(0, dtype=torch.float64)
