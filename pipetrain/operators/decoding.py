"""The operators of one decoding step. None is differentiated."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.dispatch import ALIGNMENT, Operator


@Operator
def cached_attention(
    query: Tensor,
    cache: Tensor,
    rows: Tensor | None,
    lengths: Tensor | None,
    bias: Tensor | None,
    head_dim: int,
    scale: float,
    soft_cap: float = 0.0,
) -> Tensor:
    """Attend with one query for each hypothesis to the keys and values in some rows of a cache.

    Each row of `cache` is a key and then its value. The queries form equal groups, and group g sees
    the first `lengths[g]` of the rows `rows[g]`. `bias` is [heads, columns of `rows`], and
    `soft_cap` is that of `AttentionOptions`.

    Off the CPU, a caller may prepare these once for many calls. `lengths` may be their
    `length_mask`, or None if every column is seen. Without `rows`, the cache is [groups, columns,
    width], and already has each group's rows in order.
    """
    if rows is not None:
        cache = cache.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    groups, columns, _ = cache.shape
    key, value = cache.view(groups, columns, 2, -1, head_dim).permute(2, 0, 3, 1, 4)
    heads = query.reshape(groups, len(query) // groups, -1, head_dim).transpose(1, 2)
    shape, repeats = heads.shape, heads.shape[1] // key.shape[1]
    if repeats > 1 and bias is None:  # The heads that share a key head become its further queries.
        heads = heads.reshape(groups, key.shape[1], -1, head_dim)
    elif repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    mask = lengths
    if lengths is not None and not lengths.is_floating_point():
        mask = length_mask(lengths, columns, query.dtype)
    if bias is not None:
        biased = query.new_empty(1 if mask is None else groups, len(bias), 1, _aligned(columns))
        biased = biased[..., :columns].copy_(bias[:, None])
        mask = biased if mask is None else biased.add_(mask)
    if soft_cap:
        scores = (heads * (scale / soft_cap) @ key.mT).tanh_().mul_(soft_cap)
        output = (scores if mask is None else scores.add_(mask)).softmax(-1) @ value
    else:
        output = F.scaled_dot_product_attention(heads, key, value, mask, scale=scale)
    if output.shape != shape:
        output = output.reshape(shape)
    return output.transpose(1, 2).reshape(query.shape)


def length_mask(lengths: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Return what attention adds to its scores, [groups, 1, 1, columns]: -inf past each length."""
    is_past = torch.arange(_aligned(columns), device=lengths.device) >= lengths.view(-1, 1, 1, 1)
    return torch.zeros_like(is_past, dtype=dtype).masked_fill_(is_past, -torch.inf)[..., :columns]


def _aligned(columns: int) -> int:
    """Return the width of a mask's rows that torch's fused attention takes without a copy."""
    return columns + -columns % ALIGNMENT


@Operator
def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis, in float32. The logits may be overwritten."""
    return logits.log_softmax(-1, dtype=torch.float32)


@Operator
def top_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each sentence's best sums of a hypothesis's score and a token's log-probability.

    The inputs are [B, K, vocab], which may be overwritten, and [B, K]. The results are the sums
    and their indices among K * vocab, both [B, count].
    """
    return (log_probs + scores[..., None]).flatten(1).topk(count)


@Operator
def top_continuations(
    logits: Tensor, scores: Tensor, banned: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return `top_candidates` from logits, which may be overwritten, but no `banned` token."""
    return top_candidates(log_softmax(logits).index_fill_(2, banned, -torch.inf), scores, count)


def grouped_top_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return grouped_topk(log_probs.add_(scores[..., None]).flatten(1), count)


def grouped_topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)` sooner, by first finding the groups with the largest maxima."""
    rows, length = values.shape
    size = next(size for size in (64, 32, 16, 8, 1) if length % size == 0)
    if size == 1 or length < 4 * size * count:
        return values.topk(count)
    groups = values.view(rows, size, -1)  # A group is a column, so the maximum is vectorised.
    chosen = groups.amax(1).topk(count).indices
    best, indices = groups.gather(2, chosen[:, None].expand(-1, size, -1)).flatten(1).topk(count)
    return best, indices // count * groups.shape[2] + chosen.gather(1, indices % count)
