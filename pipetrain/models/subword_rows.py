"""The rows that new subwords start with, which are made from those of the pieces they replace."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.models.token_tables import read_rows, replace_rows, sample_rows
from pipetrain.runtime.tensors import TensorSource

Pieces = Mapping[int, Sequence[int]]
"""The ids that each new subword replaces, by its own id. The keys are sorted."""

_DRAWN_SHARE = 0.25
"""The share of a row's variance that is drawn."""


def replaced_pieces(tokenizer: Tokenizer, side: int, new_ids: Collection[int]) -> Pieces:
    """Spell each subword among one side's `new_ids` in tokens that are no new subwords."""
    if not (new_ids and tokenizer.new_subwords):
        return {}
    ids = {token: index for index, token in enumerate(tokenizer.token_lists()[side])}
    new, pieces = set(new_ids), dict[int, list[int]]()
    for text, parts in tokenizer.new_subwords:
        # One of Marian's two vocabularies may lack a part. It then never gives the subword.
        if ids.get(text) in new and all(part in ids for part in parts):
            pieces[ids[text]] = [i for part in parts for i in pieces.get(ids[part], [ids[part]])]
    return dict(sorted(pieces.items()))


def compose_rows(weights: TensorSource, key: str, pieces: Pieces) -> TensorSource:
    """Return the weights with the subwords' drawn rows turned towards the mean of their pieces.

    Measured from the table's centre, a mean of rows is shorter than they are, and would never win
    against them as an output. So it is given their length. The drawn part keeps subwords apart
    that have the same pieces in another order, or nearly the same pieces.
    """

    def composed() -> Tensor:
        centre = sample_rows(weights, key).mean(0)
        rows, places = _read_pieces(weights, key, pieces)
        rows -= centre
        lengths = _means(rows.norm(dim=1, keepdim=True), places)
        means = F.normalize(_means(rows, places), dim=1) * lengths
        drawn = read_rows(weights, key, list(pieces)) - centre
        return centre + math.sqrt(1 - _DRAWN_SHARE) * means + math.sqrt(_DRAWN_SHARE) * drawn

    return replace_rows(weights, key, list(pieces), composed) if pieces else weights


def average_biases(weights: TensorSource, key: str, pieces: Pieces) -> TensorSource:
    """Return the weights with the mean of its pieces' biases for each subword."""
    if not pieces:
        return weights
    return replace_rows(
        weights, key, list(pieces), lambda: _means(*_read_pieces(weights, key, pieces))
    )


def _read_pieces(weights: TensorSource, key: str, pieces: Pieces) -> tuple[Tensor, list[list[int]]]:
    """Return the rows of all pieces in float64, and where each subword's are among them."""
    ids = sorted({index for own in pieces.values() for index in own})
    place = {index: position for position, index in enumerate(ids)}
    places = [[place[index] for index in own] for own in pieces.values()]
    return read_rows(weights, key, ids).double(), places


def _means(rows: Tensor, places: Sequence[list[int]]) -> Tensor:
    return torch.stack([rows[own].mean(0) for own in places])
