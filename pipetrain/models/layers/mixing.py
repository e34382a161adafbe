"""Attention's arithmetic by torch's operators, on padded heads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.tape import by_autograd
from pipetrain.runtime.context import Context

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

Pull = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor | None]
"""Takes the output's gradient, and fills in those of the queries, keys and values. Returns that of
`Scoring.added`, if it is learned."""


class Scoring(NamedTuple):
    heads: int
    scale: float
    added: Tensor | None
    """[B or 1, heads or 1, T or 1, S]"""
    learned: bool = False
    only_causal: bool = False
    """Hide later keys without a mask in `added`. Only the fused operator can."""


def mix(
    context: Context, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dropout: Dropout
) -> tuple[Tensor, Pull | None]:
    """All are [B * heads, T or S, d]."""
    # The fused kernel's dropout takes no generator, so it could not be recomputed.
    if dropout.active:
        return _plain(context, query, key, value, scoring, dropout)
    return _fused(context, query, key, value, scoring)


def _plain(
    context: Context, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dropout: Dropout
) -> tuple[Tensor, Pull]:
    heads, scale, added, learned, _ = scoring
    shape = added.shape if added is not None else ()
    if added is None:
        added = query.new_zeros(())
    else:
        added = added.expand(query.shape[0] // heads, heads, -1, -1).flatten(0, 1)
    # Scaled within the product, since the unscaled one may be past float16's range.
    weights = torch.baddbmm(added, query, key.mT, alpha=scale).softmax(2, query.dtype)
    mask = dropout.mask(context, weights)
    dropped = weights * mask

    def pull(gradient: Tensor, of_query: Tensor, of_key: Tensor, of_value: Tensor) -> Tensor | None:
        torch.bmm(dropped.mT, gradient, out=of_value)
        slopes = torch.bmm(gradient, value.mT).mul_(mask)
        slopes = torch._softmax_backward_data(slopes, weights, 2, weights.dtype)
        of_query.baddbmm_(slopes, key, beta=0, alpha=scale)
        of_key.baddbmm_(slopes.mT, query, beta=0, alpha=scale)
        return slopes.unflatten(0, (-1, heads)).sum_to_size(shape) if learned else None

    return torch.bmm(dropped, value), pull


def _fused(
    context: Context, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> tuple[Tensor, Pull | None]:
    heads, scale, added, learned, only_causal = scoring

    def attend(query: Tensor, key: Tensor, value: Tensor, added: Tensor | None = added) -> Tensor:
        query, key, value = (part.unflatten(0, (-1, heads)) for part in (query, key, value))
        if query.is_meta and not learned:  # There torch would keep the scores, as no device does.
            return _flash(query, key, value, is_causal=only_causal, attn_mask=added)[0].flatten(
                0, 1
            )
        mixed = F.scaled_dot_product_attention(
            query, key, value, added, is_causal=only_causal, scale=scale
        )
        return mixed.flatten(0, 1)

    if context.tape is None:
        return attend(query, key, value), None
    more = [added] if learned and added is not None else []
    mixed, pull_all = by_autograd(attend, query, key, value, *more)

    def pull(gradient: Tensor, of_query: Tensor, of_key: Tensor, of_value: Tensor) -> Tensor | None:
        found = pull_all(gradient)
        torch._foreach_copy_([of_query, of_key, of_value], list(found[:3]))
        return found[3] if learned else None

    return mixed, pull
