"""Finds the text that a teacher translates, and the validation sets that stay as they are."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.folders import (
    DataFolder,
    check_one_direction,
    choose_validation,
    corpus_names,
    training_folders,
)
from pipetrain.data.monolingual import find_monolingual
from pipetrain.data.opening import is_raw, prepared_tokenizer, resolve_data_folder
from pipetrain.data.preparing.holdout import hold_out
from pipetrain.data.reversing import check_reversible
from pipetrain.data.text import changed_error, checksum
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.distilling.recovering import recover_pairs, recover_sources
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceText:
    """One file of sources."""

    name: str
    """The user's name for the text."""
    path: Path
    checksum: str
    references: Path | None = None
    """The file of its real translations, if there is one."""

    def check_unchanged(self) -> None:
        if checksum(self.path) != self.checksum:
            raise changed_error(self.path)


@dataclass(frozen=True)
class SourceCorpus:
    """What the distilled corpus of one folder of DATA is made from."""

    name: str
    folder: Path
    direction: Direction
    prefix: str | None
    """The prefix that the student's sources get, if one is given."""
    shards: dict[str, list[SourceText]]
    """The texts of each training split. The first split has those of --monolingual, too."""
    valid: dict[str, Bitext]
    tokenizer: Tokenizer | None
    """The tokenizer of a prepared folder."""
    both_ways: bool
    """Whether the student also translates from the target language."""

    @property
    def task(self) -> str:
        """The direction and the prefix in words. The teacher is set up once for each."""
        direction = " to ".join(self.direction)
        return direction if self.prefix is None else f"{direction} after {self.prefix!r}"

    @property
    def texts(self) -> list[SourceText]:
        return [text for texts in self.shards.values() for text in texts]


def find_sources(
    data: DataConfig, validates: bool, model: Tokenizer | None, earlier: Mapping[str, str]
) -> list[SourceCorpus]:
    """List a run's corpora. The student's `model` supplies languages that are not given.

    `earlier` has checksums by name, which stand for files of --monolingual that are gone.
    """
    folders = training_folders(data, model)
    check_one_direction(data, folders)
    holding_out, subsets = choose_validation(data, folders, validates)
    monolingual = [
        _monolingual_text(name, folders[0].direction, data, earlier)
        for name in data.monolingual or ()
    ]
    corpora = []
    for folder, name, valid_names in zip(
        folders, corpus_names(data, folders), subsets, strict=True
    ):
        valid = _validation_sets(folder, valid_names, holds_out=folder in holding_out)
        shards = {shard: [_training_text(folder, shard)] for shard in folder.shards}
        shards[data.train_subset] += monolingual
        path, tokenizer = resolve_data_folder(folder.settings), None
        if not is_raw(folder.settings):
            tokenizer = prepared_tokenizer(folder.directed_settings, None)
        if data.both_directions and (vocabulary := model or tokenizer):
            check_reversible(vocabulary)
        task = folder.direction, folder.settings.source_prefix
        corpora.append(
            SourceCorpus(name, path, *task, shards, valid, tokenizer, data.both_directions)
        )
    return corpora


def _training_text(folder: DataFolder, shard: str) -> SourceText:
    if not is_raw(folder.settings):
        path = recover_sources(folder, shard)
        return SourceText(f"{shard} of {folder.settings.path}", path, checksum(path))
    text = folder.text(shard)
    text.check()
    references = text.target if text.target != text.source else None
    return SourceText(text.origin or str(text.source), text.source, text.checksums[0], references)


def _monolingual_text(
    name: str, direction: Direction, data: DataConfig, earlier: Mapping[str, str]
) -> SourceText:
    if name in earlier and not expand_home(name).exists():
        return SourceText(name, expand_home(name), earlier[name])
    path = find_monolingual(name, direction, data)
    return SourceText(name, path, checksum(path))


def _validation_sets(folder: DataFolder, names: list[str], holds_out: bool) -> dict[str, Bitext]:
    """Return the real pairs to validate on, which are those of a run without a teacher."""
    if holds_out:
        shards = list(map(folder.text, folder.shards))
        _, valid = hold_out(shards, folder.direction, folder.settings.both_directions)
        log.info(f"found no valid split, so {valid.size[0]:,} real pairs are held out as valid")
        return {"valid": valid}
    if not is_raw(folder.settings):
        return {name: recover_pairs(folder, name) for name in names}
    texts = {name: folder.text(name) for name in names}
    for text in texts.values():
        text.check()
    return texts
