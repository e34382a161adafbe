"""Weights the chunks' losses so that their sum is the whole batch's."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pipetrain.api.batches import count_rows
from pipetrain.errors import UserError
from pipetrain.runtime.values import tensors_in

Loss = Callable[[Any, Any], Tensor]

# The mean of these losses is not over rows: it leaves out ignored labels and weights the others.
_OVER_LABELS: dict[Any, Any] = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_ADVICE = "Have it return the sum divided by the whole batch's count, and pass reduction='sum'."


def chunk_losses(
    loss: Loss, reduction: str | None, target: Any, chunks: Sequence[Any]
) -> list[Loss]:
    """Return a loss function for each `(input, target)` chunk, scaled to its share of the batch."""
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    for known, kind in _OVER_LABELS.items():
        if function is known:
            loss = kind(**options)
    declared = getattr(loss, "reduction", options.get("reduction"))
    declared = "mean" if declared == "batchmean" else declared
    reduction = reduction or declared or "mean"
    if reduction not in ("mean", "sum") or declared not in (None, reduction):
        conflict = f", and that of the loss is {declared!r}" if declared else ""
        raise UserError(
            f"reduction is {reduction!r}{conflict}. "
            "Expected 'mean' or 'sum', whichever the loss function takes over a batch."
        )
    rows = [count_rows(chunk) for chunk in chunks]
    if reduction == "sum" or len(chunks) == 1:
        return [partial(_scaled_loss, loss, 1.0)] * len(chunks)
    if type(loss) in _OVER_LABELS.values() and _are_labels(target):
        summing: Any = copy.copy(loss)
        summing.reduction = "sum"
        share = 1 / _mean_denominator(target, summing.ignore_index, summing.weight)
        return [partial(_scaled_loss, summing, share)] * len(chunks)
    if any(map(_are_labels, tensors_in(target))):
        return [partial(_scaled_custom_loss, loss, count / sum(rows), target) for count in rows]
    return [partial(_scaled_loss, loss, count / sum(rows)) for count in rows]


def _are_labels(tensor: Tensor) -> bool:
    """Return whether a tensor holds integers, such as class indices."""
    return not tensor.is_floating_point() and not tensor.is_complex()


def _mean_denominator(labels: Tensor, ignored: int, weight: Tensor | None) -> Tensor:
    """Return what torch's mean divides by: the summed class weights of the labels not ignored."""
    counted = labels != ignored
    if weight is not None:
        counted = counted * weight.to(labels.device)[labels.long().clamp(0, len(weight) - 1)]
    return counted.sum(dtype=torch.float64)


def _scaled_loss(loss: Loss, share: Any, output: Any, target: Any) -> Tensor:
    """Compute a chunk's loss, check that it is one number, and multiply it by `share`."""
    value = loss(output, target)
    if not isinstance(value, Tensor) or value.dim():
        actual = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UserError(f"the loss function returned {actual}; expected a tensor of one number.")
    return value * (share.to(value) if isinstance(share, Tensor) else share)


def _scaled_custom_loss(loss: Loss, share: float, whole: Any, output: Any, target: Any) -> Tensor:
    """Scale a user's own loss, correcting the means over labels that it takes with torch's."""
    pairs = zip(tensors_in(target), tensors_in(whole), strict=True)
    labels = [pair for pair in pairs if _are_labels(pair[0])]
    with _WholeBatchMeans(labels, share) as means:
        value = _scaled_loss(loss, share, output, target)
    ignored = getattr(loss, "ignore_index", None)
    if not means.seen and ignored is not None and any((t == ignored).any() for t, _ in labels):
        raise UserError(
            f"the loss {type(loss).__name__} has ignore_index={ignored} and takes its own mean, so "
            f"a chunk's share of it is not known. {_ADVICE}"
        )
    return value


class _WholeBatchMeans(TorchFunctionMode):
    """Makes a mean over labels come out right once it is multiplied by the chunk's share."""

    def __init__(self, labels: Sequence[tuple[Tensor, Tensor]], share: float) -> None:
        """`labels` pairs each tensor of the chunk's target with that of the whole batch."""
        super().__init__()
        self._labels, self._share, self.seen = labels, share, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _OVER_LABELS:
            return func(*args, **(kwargs or {}))
        call = inspect.signature(func).bind(*args, **(kwargs or {}))
        call.apply_defaults()
        given: dict[str, Any] = call.arguments
        if given["reduction"] != "mean" or not _are_labels(given["target"]):
            return func(**given)
        self.seen, used = True, given["target"]
        count = partial(_mean_denominator, ignored=given["ignore_index"], weight=given["weight"])
        for chunk_labels, batch_labels in self._labels:
            if _are_same_labels(chunk_labels, used):
                summed = func(**dict(given, reduction="sum"))
                return summed / (count(batch_labels).item() * self._share)
        if count(used) != used.numel():
            raise UserError(
                f"the loss calls {func.__name__} with ignored or weighted labels that are not the "
                f"target's own, so a chunk's share of the mean is not known. {_ADVICE}"
            )
        return func(**given)


def _are_same_labels(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors hold the same labels, in any shape and order."""
    if one.numel() != other.numel():
        return False
    return one.flatten().long().sort().values.equal(other.flatten().long().sort().values)
