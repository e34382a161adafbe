"""Holds out validation pairs from the training text of a raw corpus that has no valid split."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.corpora.bitext import Bitext, rejected_path
from pipetrain.data.preparing.cleaning import may_be_held_out, measure_pairs, write_pairs
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

MIN_PAIRS = 2
"""Holding out needs one pair to validate on, and one to train on."""


def _held_out_count(pairs: int) -> int:
    """Return 5% of the pairs and at most 1,000. A small corpus gives 10%, up to 50."""
    return min(1000, max(pairs // 20, min(50, pairs // 10), 1))


def hold_out(shards: Sequence[Bitext], langs: Direction, both_ways: bool) -> tuple[Bitext, Bitext]:
    """Split the first shard into the pairs to train on and those to validate on.

    The choice depends on the text alone, so that every command finds the same pairs. For a model
    that learns `both_ways`, neither side of a held-out pair stays on any side of the training text.
    """
    train = shards[0]

    def write(staging: Path) -> None:
        measures = [measure_pairs(shard, workers=None) for shard in shards]
        kept, held = _choose_held_out(measures, both_ways)
        if not (kept.any() and held.any()):
            raise UserError(
                f"{train.name} has too few different pairs to validate on some and train on the "
                f"rest. Add valid.{langs[0]} and valid.{langs[1]}, or --disable-validation."
            )
        write_pairs(train, kept, Bitext.from_prefix(staging / "train", langs))
        write_pairs(train, held, Bitext.from_prefix(staging / "valid", langs))
        train.check_unchanged()

    kind = "held out both ways" if both_ways else "held out"
    entry = cache_entry((kind, [shard.checksums for shard in shards], langs), write)
    rest, valid = (
        Bitext.from_prefix(entry / name, langs, train.name) for name in ("train", "valid")
    )
    if train.rejected:
        rest, valid = (replace(text, rejected=rejected_path(text.target)) for text in (rest, valid))
    return rest, valid


def _choose_held_out(shards: list[np.ndarray], both_ways: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the first shard's pairs that stay, and of those that are held out."""
    pairs, everything = shards[0], np.concatenate(shards, axis=1)
    count, hashes = pairs.shape[1], pairs["hash"]
    sources = slice(None) if both_ways else slice(1)  # The sides that the model translates from.
    in_other_shards = np.isin(hashes[sources], everything["hash"][sources, count:]).any(axis=0)
    eligible = may_be_held_out(pairs) & ~in_other_shards
    # Sentences that occur once come first. They take no other pair with them, and are the same
    # in both directions.
    repeated = np.zeros(count, bool)
    for side in everything["hash"]:
        _, inverse, counts = np.unique(side, return_inverse=True, return_counts=True)
        repeated |= counts[inverse[:count]] > 1
    order = np.lexsort((hashes[0] + hashes[1], repeated))
    held = np.zeros(count, bool)
    held[order[eligible[order]][: _held_out_count(int(eligible.sum()))]] = True
    shared = np.isin(hashes[sources], hashes[sources, held])
    return np.asarray(~shared.any(axis=0)), held
