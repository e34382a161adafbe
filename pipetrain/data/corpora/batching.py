"""Decides which pairs share a batch, and the order of the batches, both as fairseq does."""

import numpy as np

from pipetrain.data.corpora.split import Split


def blank_mask(split: Split) -> np.ndarray:
    """Return a mask of the pairs that have a side without any text."""
    return np.any([side.sizes == side.side.empty_length for side in split.sides], axis=0)


def lacks_rejected_mask(split: Split) -> np.ndarray:
    """Return a mask of the pairs whose rejected translation is blank, if the split has such."""
    if split.rejected is None:
        return np.zeros(len(split), bool)
    return split.rejected.sizes == split.rejected.side.empty_length


def too_long_mask(
    split: Split, max_source: int, max_target: int, truncate: bool = False
) -> np.ndarray:
    """Return a mask of the pairs over the limits. With `truncate`, no source is too long."""
    long = np.any([side.sizes > max_target for side in split.sides[1:]], axis=0)
    return long if truncate else long | (split.source.sizes > max_source)


def usable_mask(
    split: Split, max_source: int, max_target: int, truncate: bool = False
) -> np.ndarray:
    """Return a mask of the pairs to train on: those that are neither blank nor too long."""
    return ~(blank_mask(split) | too_long_mask(split, max_source, max_target, truncate))


def make_batches(
    source_sizes: np.ndarray,
    target_sizes: np.ndarray,
    *,
    keep: np.ndarray,
    max_tokens: int | None,
    batch_size: int | None,
    multiple: int,
    seed: int,
) -> list[np.ndarray]:
    """Group the indices of the pairs to `keep` by length. One over `max_tokens` is alone."""
    order = np.random.RandomState(seed).permutation(len(source_sizes))
    order = order[np.lexsort((target_sizes[order], source_sizes[order]))]
    order = order[keep[order]]
    lengths = np.maximum(source_sizes, target_sizes)[order].astype(np.int64)
    batches, start = [], 0
    while start < len(order):
        count = min(len(order) - start, batch_size or len(order))
        if max_tokens and count > 1:
            count = min(count, max_tokens // max(int(lengths[start]), 1))
            padded = np.maximum.accumulate(lengths[start : start + count]) * np.arange(1, count + 1)
            count = max(int(padded.searchsorted(max_tokens, side="right")), 1)
        if count > multiple:
            count -= count % multiple
        batches.append(order[start : start + count])
        start += count
    return batches


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return an epoch's shuffled order of `count` batches. Epochs count from 1."""
    return np.random.RandomState(seed + epoch).permutation(count)
