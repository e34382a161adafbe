"""Which sentences of a test set also occur in the text that a model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.report import lines_also_in
from pipetrain.data.corpora.split import Split
from pipetrain.data.folders import DataFolder, choose_validation, training_folders
from pipetrain.data.opening import is_raw, open_corpus, resolve_data_folder
from pipetrain.data.preparing.cleaning import measure_lines, measure_pairs
from pipetrain.data.preparing.raw import find_split_texts
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.schema import Config

_HASHES = "hashes.npy"


@dataclass
class Overlap:
    """The indices of the lines that were in the training text, on each side."""

    sources: set[int] = field(default_factory=set)
    references: set[int] = field(default_factory=set)


def find_overlap(runs: Sequence[Config], split: Split, tokenizer: Tokenizer) -> Overlap:
    """Look for a split's lines in the runs' corpora of the same two languages."""
    overlap, langs = Overlap(), {tokenizer.source_lang, tokenizer.target_lang}
    for run in runs:
        data = replace(run.data, corpus=None)  # A corpus that is gone is not fetched for this.
        folders = training_folders(data, tokenizer)
        holding_out, _ = choose_validation(data, folders, not run.validation.disable_validation)
        for folder in folders:
            if set(folder.direction) != langs:
                continue
            if is_raw(folder.settings):
                _search_text(folder, folder in holding_out, split, tokenizer, overlap)
            else:
                _search_ids(folder, split, tokenizer, overlap)
    return overlap


def _search_text(
    folder: DataFolder, holds_out: bool, split: Split, tokenizer: Tokenizer, overlap: Overlap
) -> None:
    """Add the lines that a raw folder's training text has, apart from the pairs held out of it."""
    data, lines = folder.settings, range(len(split))
    sources = split.sources() or [tokenizer.decode_source(split.source[line]) for line in lines]
    references = split.references() or [tokenizer.decode(split.target[line]) for line in lines]
    texts = list(map(folder.text, folder.shards))
    if holds_out:
        path, shards = resolve_data_folder(data), folder.shards
        texts[0] = find_split_texts(path, data, shards, folder.direction, shards)[shards[0]]
    for text in texts:
        hashes = dict(zip(folder.direction, _line_hashes(text), strict=True))
        overlap.sources |= _lines_among(sources, hashes[tokenizer.source_lang])
        overlap.references |= _lines_among(references, hashes[tokenizer.target_lang])


def _search_ids(folder: DataFolder, split: Split, tokenizer: Tokenizer, overlap: Overlap) -> None:
    """Add the lines whose ids a prepared folder's training splits have."""
    source, target = tokenizer.source_lang, tokenizer.target_lang
    data = replace(folder.settings, source_lang=source, target_lang=target, preference=None)
    for train in open_corpus(data, folder.shards, tokenizer).splits.values():
        overlap.sources.update(lines_also_in(split.source, train.source))
        overlap.references.update(lines_also_in(split.target, train.target))


def _line_hashes(text: Bitext) -> np.ndarray:
    """Return the hashes of the text's lines, as [side, pair]. They are kept in the cache."""

    def write(staging: Path) -> None:
        np.save(staging / _HASHES, measure_pairs(text, workers=None)["hash"])
        text.check_unchanged()

    return np.load(cache_entry(("line hashes", text.checksums), write) / _HASHES)


def _lines_among(lines: list[str], training_hashes: np.ndarray) -> set[int]:
    """Return the indices of the lines, other than blank ones, that have one of these hashes."""
    measures = measure_lines(lines)
    is_known = np.isin(measures["hash"], training_hashes) & (measures["words"] > 0)
    return set(np.flatnonzero(is_known).tolist())
