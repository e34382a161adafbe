"""Attention's arithmetic: from queries, keys and values to the mixed values, and back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.tape import by_autograd
from pipetrain.runtime.context import Context

_SHORT = 128  # Up to this length, plain products train faster on a CPU than the fused kernel.
_VECTOR = 16  # Floats in a CPU's widest register.
_FEW_SCORES = 2048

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
    """`added` hides later keys and does nothing else, which a fused kernel can do faster."""


def mix(
    context: Context, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dropout: Dropout
) -> tuple[Tensor, Pull | None]:
    """All are [B * heads, T or S, d]."""
    short = max(query.shape[1], key.shape[1]) <= _SHORT and not query.is_cuda
    # The fused kernel's dropout takes no generator, so it could not be recomputed.
    if (short and dropout.training) or dropout.active:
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
    weights = _softmax(torch.baddbmm(added, query, key.mT, alpha=scale))
    mask = dropout.mask(context, weights) if dropout.active else None
    dropped = weights if mask is None else weights * mask

    def pull(gradient: Tensor, of_query: Tensor, of_key: Tensor, of_value: Tensor) -> Tensor | None:
        torch.bmm(dropped.mT, gradient, out=of_value)
        slopes = torch.bmm(gradient, value.mT)
        if mask is not None:
            slopes.mul_(mask)
        slopes = torch._softmax_backward_data(slopes, weights, 2, weights.dtype)
        of_query.baddbmm_(slopes, key, beta=0, alpha=scale)
        of_key.baddbmm_(slopes.mT, query, beta=0, alpha=scale)
        return slopes.unflatten(0, (-1, heads)).sum_to_size(shape) if learned else None

    return torch.bmm(dropped, value), pull


def _softmax(scores: Tensor) -> Tensor:
    length = scores.shape[2]
    if length >= _VECTOR or not scores.is_cpu or scores.numel() < _FEW_SCORES:
        return scores.softmax(2, scores.dtype)
    # torch is several times slower on rows that do not fill a register.
    padded = F.pad(scores, (0, _VECTOR - length), value=-torch.inf)
    return padded.softmax(2)[..., :length].contiguous()


def _fused(
    context: Context, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> tuple[Tensor, Pull | None]:
    heads, scale, added, learned, only_causal = scoring

    def attend(query: Tensor, key: Tensor, value: Tensor, added: Tensor | None = added) -> Tensor:
        query, key, value = (part.unflatten(0, (-1, heads)) for part in (query, key, value))
        mixed = F.scaled_dot_product_attention(
            query, key, value, None if only_causal else added, is_causal=only_causal, scale=scale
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
