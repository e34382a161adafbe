"""Chooses the training pairs that a model finds likeliest for each token.

The text streams past the model, and memory holds one score for each pair.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.text import read_lines

log = logging.getLogger(__name__)

PairScorer = Callable[[Iterator[tuple[str, str]], int], np.ndarray]
"""A function of some pairs and their number. It returns each target's mean log-probability for a
token, which is minus infinity if the target is too long."""


@dataclass(frozen=True)
class ModelFilter:
    """--filter-model and --keep. A prepared folder's fingerprint hashes this `repr`."""

    model_fingerprint: str
    keep: float
    score: PairScorer = field(repr=False)


def find_unlikely(
    model_filter: ModelFilter, text: Bitext, pairs: np.ndarray, kept: np.ndarray
) -> dict[str, np.ndarray]:
    """Return masks of the `kept` pairs to remove, each under its reason.

    `pairs` is the result of `measure_pairs`. Copies and blanks go first, without a score: a model
    that can copy finds a copy likelier than any translation.
    """
    is_blank = kept & (pairs["words"] == 0).any(axis=0)
    is_copy = kept & ~is_blank & (pairs["hash"][0] == pairs["hash"][1])
    is_scored = kept & ~is_blank & ~is_copy
    lines = zip(read_lines(text.source), read_lines(text.target), strict=True)
    scores = np.full(len(kept), -np.inf, np.float32)
    scores[is_scored] = model_filter.score(
        itertools.compress(lines, is_scored), int(is_scored.sum())
    )

    rows = np.flatnonzero(kept)
    ranked = rows[np.lexsort((~is_scored[rows], -scores[rows]))]
    count = max(1, round(model_filter.keep * len(rows)))
    removed = kept.copy()
    removed[ranked[:count]] = False
    if unwanted := np.count_nonzero(kept & ~removed & ~is_scored):
        log.warning(
            f"--keep {model_filter.keep:g} keeps {unwanted:,} pairs that are copies or have a "
            f"blank side, since only {is_scored.sum():,} of {len(rows):,} are neither. "
            "Give a lower share."
        )
    has_score = np.isfinite(scores)
    unlikely = "pairs that the model finds least likely"
    if len(lowest := scores[has_score & ~removed]):
        unlikely += f", at {lowest.min():.2f} nats a token or less"
    return {
        "pairs with a blank side": removed & is_blank,
        "pairs whose target is a copy of the source": removed & is_copy,
        "pairs whose target is too long for the model": removed & is_scored & ~has_score,
        unlikely: removed & has_score,
    }
