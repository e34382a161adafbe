"""Changing rows of the stored tables of tokens: the two embeddings and the output layer.

A table is read a few rows at a time, since it may be the largest tensor of a model.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.tensors import TensorSource, TensorSpec, split_into_pieces

_ROWS_AT_ONCE = 256
_SAMPLED_ROWS = 4096  # Enough to show how a table's rows are spread.


def resize_table(weights: TensorSource, key: str, size: int) -> TensorSource:
    """Return the weights with a table of `size` rows. Added rows are the mean row."""
    stored = weights.specs[key]
    spec = TensorSpec((size, *stored.shape[1:]), stored.dtype)
    if size == stored.shape[0]:
        return weights
    if size < stored.shape[0]:
        return weights | TensorSource.lazy({key: spec}, lambda _: weights.read(key)[:size])

    def pieces(_: str) -> Iterator[Tensor]:
        total = sum(rows.sum(0, dtype=torch.float64) for rows in _row_blocks(weights, key))
        mean = torch.as_tensor(total / stored.shape[0]).to(stored.dtype)
        return split_into_pieces(chain(weights.pieces(key), [mean.repeat(size - stored.shape[0])]))

    return weights | TensorSource({key: spec}, pieces)


def replace_rows(
    weights: TensorSource, key: str, ids: Sequence[int], read_values: Callable[[], Tensor]
) -> TensorSource:
    """Return the weights with other values in a table's rows `ids`, and the table in float32."""
    spec = weights.specs[key]
    dtype = torch.promote_types(spec.dtype, torch.float32)

    def blocks() -> Iterator[Tensor]:
        places, values = torch.tensor(ids), read_values().to(dtype)
        for rows in _row_blocks(weights, key):
            inside = (places >= 0) & (places < len(rows))
            yield rows.to(dtype).index_copy(0, places[inside], values[inside]).flatten()
            places = places - len(rows)

    return weights | TensorSource(
        {key: TensorSpec(spec.shape, dtype)}, lambda _: split_into_pieces(blocks())
    )


def read_rows(weights: TensorSource, key: str, ids: Sequence[int]) -> Tensor:
    """Return a table's rows `ids`, which are sorted."""
    return torch.cat(list(_picked_rows(weights, key, ids)))


def select_rows(weights: TensorSource, key: str, ids: Sequence[int]) -> TensorSource:
    """Return the weights with only the rows `ids` of a table or a bias, which are sorted."""
    stored = weights.specs[key]
    spec = TensorSpec((len(ids), *stored.shape[1:]), stored.dtype)

    def pieces(_: str) -> Iterator[Tensor]:
        return split_into_pieces(rows.flatten() for rows in _picked_rows(weights, key, ids))

    return weights | TensorSource({key: spec}, pieces)


def add_token_rows(
    weights: TensorSource, key: str, size: int, ids: Sequence[int], seed: int
) -> TensorSource:
    """Return the weights with a table of `size` rows, whose rows `ids` are drawn from the seed."""
    larger = resize_table(weights, key, size)
    if not ids:
        return larger
    return replace_rows(larger, key, ids, partial(_draw_rows, weights, key, len(ids), seed))


def sample_rows(weights: TensorSource, key: str) -> Tensor:
    """Return rows from all over a table, in float64."""
    size = weights.specs[key].shape[0]
    return read_rows(weights, key, range(0, size, max(1, size // _SAMPLED_ROWS))).double()


def _draw_rows(weights: TensorSource, key: str, count: int, seed: int) -> Tensor:
    """Draw rows whose columns have the mean and the deviation of the table's.

    New tokens are then as far apart as old ones. Columns are drawn independently: with the table's
    whole covariance, some new tokens would look frequent, and outbid those that the model wants.
    """
    sample = sample_rows(weights, key)
    generator = torch.Generator().manual_seed(derive_seed(seed, key))
    noise = torch.randn(count, sample.shape[1], generator=generator, dtype=torch.float64)
    return sample.mean(0) + sample.std(0) * noise


def _picked_rows(weights: TensorSource, key: str, ids: Sequence[int]) -> Iterator[Tensor]:
    """Yield a table's rows `ids`, which are sorted, a few at a time."""
    places = torch.tensor(ids)
    for rows in _row_blocks(weights, key):
        yield rows[places[(places >= 0) & (places < len(rows))]]
        places = places - len(rows)


def _row_blocks(weights: TensorSource, key: str) -> Iterator[Tensor]:
    """Yield a table as matrices of a few rows each."""
    spec = weights.specs[key]
    width = spec.size // spec.shape[0]
    return (
        part.view(-1, width)
        for part in split_into_pieces(weights.pieces(key), _ROWS_AT_ONCE * width)
    )
