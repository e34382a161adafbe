"""Cutting a mini-batch into chunks, and putting outputs and losses together again."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.errors import UserError
from pipetrain.runtime.values import map_tensors, tensors_in

Loss = Callable[[Any, Any], Tensor]

_OVER_LABELS: dict[Any, Any] = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}


def count_rows(batch: Any) -> int:
    sizes = sorted({len(tensor) for tensor in tensors_in(batch) if tensor.dim()})
    if len(sizes) != 1 or not sizes[0]:
        found = f"tensors of {' and '.join(map(str, sizes))} rows" if sizes else "no rows"
        raise UserError(
            f"this batch has {found}. It is cut along the first dimension, which must have "
            "one size, above 0, in every tensor of the input and the target."
        )
    return sizes[0]


def split(batch: Any, chunks: int) -> list[Any]:
    """At most `chunks`, none empty. What has no first dimension goes to each of them whole."""
    count = min(chunks, count_rows(batch))
    parts = {t: t.tensor_split(count) if t.dim() else [t] * count for t in tensors_in(batch)}
    return [map_tensors(partial(_part, parts, index), batch) for index in range(count)]


def _part(parts: dict[Tensor, Any], index: int, tensor: Tensor) -> Tensor:
    return parts[tensor][index]


def join(outputs: Sequence[Any]) -> Any:
    columns = zip(*map(tensors_in, outputs), strict=True)
    return map_tensors(lambda t: (torch.cat if t.dim() else torch.stack)(next(columns)), outputs[0])


def chunk_losses(loss: Loss, reduction: str | None, target: Any, rows: Sequence[int]) -> list[Loss]:
    """A function for each chunk, such that their sum is the loss of the whole batch."""
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    for known, kind in _OVER_LABELS.items():
        if function is known:
            loss = kind(**options)
    own = getattr(loss, "reduction", options.get("reduction"))
    own = "mean" if own == "batchmean" else own
    reduction = reduction or own or "mean"
    if reduction not in ("mean", "sum") or own not in (None, reduction):
        raise UserError(
            f"reduction is {reduction!r}{f', and that of the loss is {own!r}' if own else ''}. "
            "Expected 'mean' or 'sum', whichever the loss function takes over a batch."
        )
    shares: Sequence[Any] = [count / sum(rows) if reduction == "mean" else 1.0 for count in rows]
    if own == "mean" and type(loss) in _OVER_LABELS.values() and not target.is_floating_point():
        # This mean is not over rows: it leaves out ignored labels and weighs the others.
        summing: Any = copy.copy(loss)
        loss, summing.reduction = summing, "sum"
        counted = target != summing.ignore_index
        if summing.weight is not None:
            counted = counted * summing.weight.to(target.device)[target * counted]
        shares = [1 / counted.sum(dtype=torch.float64)] * len(rows)
    return [partial(_share_of, loss, share) for share in shares]


def _share_of(loss: Loss, share: Any, output: Any, target: Any) -> Tensor:
    value = loss(output, target)
    if not isinstance(value, Tensor) or value.dim():
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UserError(f"the loss function returned {found}; expected a tensor of one number.")
    return value * (share.to(value) if isinstance(share, Tensor) else share)
