"""Removes pairs from the training text, and draws valid and test from it.

The text is read twice. In between, memory holds two hashes and two lengths for each pair.
"""

import hashlib
import itertools
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipetrain.data.corpora.bitext import Bitext, rejected_path
from pipetrain.data.preparing.filtering import ModelFilter, find_unlikely
from pipetrain.data.scripts import HAN, KANA, SOUTHEAST_ASIAN
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.workers import map_lines
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

_SENTENCE = np.dtype([("hash", "<u8"), ("words", "<f4")])
# Scripts without spaces, and about how many of their characters make a word.
_UNSPACED = {re.compile(f"[{HAN}{KANA}]"): 2, re.compile(f"[{SOUTHEAST_ASIAN}]"): 5}
_ANY_UNSPACED = re.compile(f"[{HAN}{KANA}{SOUTHEAST_ASIAN}]")


@dataclass(frozen=True)
class Cleaning:
    """The cleaning flags of `prepare`. A prepared folder's fingerprint hashes this `repr`."""

    remove_duplicates: bool = False
    max_length_ratio: float | None = None
    remove_overlap: bool = False
    hold_out_valid: int = 0
    hold_out_test: int = 0
    seed: int = 1
    open_filter: Callable[[Direction], ModelFilter] | None = field(default=None, repr=False)
    """Opens --filter-model for the corpus's languages."""

    def flags(self) -> dict[str, object]:
        """Return the plain values, for the manifest."""
        return {name: value for name, value in vars(self).items() if name != "open_filter"}


def clean_splits(
    texts: Mapping[str, Bitext],
    cleaning: Cleaning,
    langs: Direction,
    scratch: Path,
    workers: int | None,
    model_filter: ModelFilter | None,
) -> dict[str, Bitext]:
    """Return the splits after cleaning. Only train loses pairs, and the rest keep their order."""
    train = texts["train"]
    pairs = measure_pairs(train, workers)
    kept = np.ones(pairs.shape[1], bool)

    def remove(mask: np.ndarray, what: str) -> None:
        log.info(f"cleaning: removed {np.count_nonzero(mask & kept):,} {what}")
        kept[mask] = False

    if cleaning.remove_duplicates:
        # A pair may come several times, each with another rejected translation.
        rejected = [_measure_file(train.rejected, train, workers)] if train.rejected else []
        remove(~_first_occurrences(np.stack([*pairs, *rejected])), "duplicates")
    if ratio := cleaning.max_length_ratio:
        shorter, longer = np.sort(pairs["words"].astype(float), axis=0)
        remove(shorter == 0, "pairs with a blank side")
        remove(longer / np.maximum(shorter, 1e-9) > ratio, f"pairs of a length ratio over {ratio}")

    def remove_overlap(other: np.ndarray, name: str) -> None:
        remove(np.isin(_pair_hashes(pairs), _pair_hashes(other)), f"pairs that occur in {name}")
        if cleaning.remove_overlap:
            shared = [
                np.isin(side["hash"], other_side["hash"][other_side["words"] > 0])
                for side, other_side in zip(pairs, other, strict=True)
            ]
            remove(shared[0] | shared[1], f"more that share one side with {name}")

    for name in texts:
        if cleaning.remove_overlap and name != "train":
            remove_overlap(measure_pairs(texts[name], workers), name)
    held_out = _draw_held_out(pairs, kept, cleaning, train)
    for name, chosen in held_out.items():
        kept[chosen] = False
        log.info(f"cleaning: held out {chosen.sum():,} pairs as {name}, with seed {cleaning.seed}")
    for name, chosen in held_out.items():
        remove_overlap(pairs[:, chosen], name)
    if not kept.any():
        raise UserError(
            f"cleaning leaves none of the {len(kept):,} pairs of {train.name}. Relax the step "
            "that removed most, and check that the splits are different files."
        )
    if model_filter:  # It comes last, so the held-out pairs do not depend on a model.
        for reason, mask in find_unlikely(model_filter, train, pairs, kept).items():
            if mask.any():
                remove(mask, reason)
    log.info(f"cleaning: kept {kept.sum():,} of {len(kept):,} training pairs")
    cleaned = dict(texts)
    for name, chosen in {"train": kept, **held_out}.items():
        output = Bitext.from_prefix(scratch / f"clean-{name}", langs, train.name)
        cleaned[name] = write_pairs(train, chosen, output)
    return cleaned


def _draw_held_out(
    pairs: np.ndarray, kept: np.ndarray, cleaning: Cleaning, train: Bitext
) -> dict[str, np.ndarray]:
    """Return a mask of the pairs to hold out for each of valid and test that is asked for.

    A hash of the seed and the pair decides, so the order of the file makes no difference.
    """
    valid, test = cleaning.hold_out_valid, cleaning.hold_out_test
    if not valid + test:
        return {}
    eligible = np.flatnonzero(kept & may_be_held_out(pairs))
    if valid + test >= len(eligible):
        raise UserError(
            f"{train.name} has {len(eligible):,} different pairs to draw from, too few to hold out "
            f"{valid + test:,} and train on the rest. Hold out fewer."
        )
    salt = hashlib.sha256(str(cleaning.seed).encode()).digest()
    hashes = _pair_hashes(pairs[:, eligible])
    keys = (hashlib.blake2b(pair, digest_size=8, key=salt).digest() for pair in hashes)
    order = eligible[np.fromiter(keys, "S8").argsort(kind="stable")]
    # Valid and test take opposite ends, so that neither depends on the other's size.
    chosen = {"valid": order[:valid], "test": order[len(order) - test :]}
    return {name: np.isin(np.arange(len(kept)), rows) for name, rows in chosen.items() if len(rows)}


def measure_pairs(text: Bitext, workers: int | None) -> np.ndarray:
    """Return each sentence's hash and number of words, as an array of [side, pair]."""
    paths = dict.fromkeys((text.source, text.target))
    sides = {path: _measure_file(path, text, workers) for path in paths}
    return np.stack([sides[text.source], sides[text.target]])


def _measure_file(path: Path, text: Bitext, workers: int | None) -> np.ndarray:
    """Return the hash and the number of words of each line in one of the text's files."""
    label, total = f"measuring {path.name}", text.size[0]
    blocks = map_lines(measure_lines, read_lines(path), label=label, total=total, workers=workers)
    return np.concatenate([np.zeros(0, _SENTENCE), *blocks])


def measure_lines(lines: list[str]) -> np.ndarray:
    """Return each line's hash, which ignores spacing and composition, and its number of words."""
    measures = []
    for line in lines:
        words = unicodedata.normalize("NFC", line).split()
        digest = hashlib.blake2b(" ".join(words).encode(), digest_size=8).digest()
        measures.append((int.from_bytes(digest), _count_words(line, words)))
    return np.array(measures, _SENTENCE)


def _count_words(line: str, words: list[str]) -> float:
    """Count a line's words, estimating them in scripts without spaces."""
    if line.isascii() or not _ANY_UNSPACED.search(line):
        return len(words)
    length = 0.0
    for script, characters in _UNSPACED.items():
        line, count = script.subn(" ", line)
        length += count / characters
    return max(1, length + sum(any(map(str.isalnum, word)) for word in line.split()))


def _pair_hashes(pairs: np.ndarray) -> np.ndarray:
    """Join each pair's hashes into one value."""
    return np.ascontiguousarray(pairs["hash"].T).view(f"S{8 * len(pairs)}").ravel()


def may_be_held_out(pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that have text on both sides and repeat no earlier pair."""
    return _first_occurrences(pairs) & (pairs["words"] > 0).all(axis=0)


def _first_occurrences(pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that repeat no earlier pair."""
    first = np.zeros(pairs.shape[1], bool)
    first[np.unique(_pair_hashes(pairs), return_index=True)[1]] = True
    return first


def write_pairs(text: Bitext, chosen: Iterable[bool], output: Bitext) -> Bitext:
    """Copy the `chosen` pairs of `text` into the files of `output`, and return those."""
    write_lines(output.source, itertools.compress(read_lines(text.source), chosen))
    if text.target == text.source:
        return Bitext(output.source, output.source, output.origin)
    write_lines(output.target, itertools.compress(read_lines(text.target), chosen))
    if not text.rejected:
        return output
    rejected = rejected_path(output.target)
    write_lines(rejected, itertools.compress(read_lines(text.rejected), chosen))
    return replace(output, rejected=rejected)
