"""Finds the folders that a run trains on, their directions, and their validation sets."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext, rejected_path
from pipetrain.data.corpora.discovery import find_lone_sources, find_split
from pipetrain.data.corpora.prepared import find_prefix
from pipetrain.data.corpora.split import MissingSplit
from pipetrain.data.opening import (
    find_direction,
    is_raw,
    resolve_data_folder,
    split_data_paths,
)
from pipetrain.data.preparing.holdout import MIN_PAIRS
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import CorpusPrefix, Direction, Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)  # DATA may name one folder twice.
class DataFolder:
    """One folder of raw text or of prepared data, read in one direction."""

    settings: DataConfig
    direction: Direction
    both_ways: bool = False
    """Whether its pairs are also learned the other way round."""

    @property
    def directed_settings(self) -> DataConfig:
        """A copy of the settings that names both languages."""
        return replace(self.settings, source_lang=self.direction[0], target_lang=self.direction[1])

    @cached_property
    def shards(self) -> list[str]:
        """The splits train, train1, train2 and so on up to the first missing one, as in fairseq."""
        train, valid = self.settings.train_subset, self.settings.valid_subsets
        further = (f"{train}{number}" for number in itertools.count(1))
        present = itertools.takewhile(self.has_split, further)
        return [train, *(name for name in present if name not in valid)]

    def text(self, name: str) -> Bitext:
        """Find a split's text. The folder must be raw.

        A teacher needs no targets to train on. Where they are missing, both paths are the source's.
        """
        data, path = self.settings, resolve_data_folder(self.settings)
        may_lack_targets = data.teacher and name not in data.valid_subsets
        if may_lack_targets and (sources := find_lone_sources(path, name, self.direction)):
            return Bitext(sources, sources)
        return find_split(path, name, *self.direction, data.columns, bool(data.preference))

    def prefix(self, name: str) -> Path:
        """Find the prefix of a split's token files. The folder must be prepared."""
        return find_prefix(resolve_data_folder(self.settings), name, *self.direction)

    def has_split(self, name: str) -> bool:
        find = self.text if is_raw(self.settings) else self.prefix
        try:
            find(name)
        except MissingSplit:
            return False
        return True

    def has_rejected(self, name: str) -> bool:
        """Tell whether a split has rejected translations. The settings must ask for them."""
        if is_raw(self.settings):
            return self.text(name).rejected is not None
        target = Path(f"{self.prefix(name)}.{self.direction[1]}")
        return Path(f"{rejected_path(target)}.idx").exists()

    def can_hold_out(self) -> bool:
        """Tell whether this is raw text with enough training pairs to give some up as valid."""
        train = self.settings.train_subset
        if not (is_raw(self.settings) and self.has_split(train)):
            return False
        text = self.text(train)
        lines = itertools.islice(read_lines(text.source), MIN_PAIRS)
        return text.target != text.source and len(list(lines)) == MIN_PAIRS

    def is_reverse_of(self, other: "DataFolder") -> bool:
        """Tell whether the two have the same training pairs, in opposite directions."""
        # A teacher gives each of them other targets.
        if self.direction != other.direction[::-1] or self.settings.teacher:
            return False
        if is_raw(self.settings) and is_raw(other.settings):
            one, two = (folder.text(folder.shards[0]).checksums for folder in (self, other))
            return one == two[::-1]
        return resolve_data_folder(self.settings).samefile(resolve_data_folder(other.settings))


def folder_configs(data: DataConfig) -> list[DataConfig]:
    """Return a copy of the settings for each folder that `data` names."""
    if not data.corpora:
        paths = split_data_paths(data.path) if data.path and not data.corpus else [data.path]
        return [replace(data, path=path) for path in paths]
    return [
        replace(
            data,
            path=os.path.expanduser(entry["path"]),  # noqa: PTH111 (Path would rewrite the rest)
            source_lang=entry.get("source_lang", data.source_lang),
            target_lang=entry.get("target_lang", data.target_lang),
            columns=entry.get("columns", data.columns),
            source_prefix=entry.get("source_prefix", data.source_prefix),
            corpora=None,
        )
        for entry in data.corpora
    ]


def training_folders(data: DataConfig, model: Tokenizer | None) -> list[DataFolder]:
    """Find the folders that a run trains on. `model` supplies languages that are not given."""
    if data.corpora:  # A list of corpora means the same languages whichever model it is read for.
        model = None
    folders = [DataFolder(config, find_direction(config, model)) for config in folder_configs(data)]
    if not data.both_directions:
        return folders
    return [replace(one, both_ways=not any(map(one.is_reverse_of, folders))) for one in folders]


def folder_prefixes(folders: Sequence[DataFolder]) -> list[CorpusPrefix]:
    """List each folder's direction and prefix, and then each reverse, which has no prefix."""
    forward = [(folder.direction, folder.settings.source_prefix) for folder in folders]
    return forward + [(folder.direction[::-1], None) for folder in folders if folder.both_ways]


def choose_validation(
    data: DataConfig, folders: Sequence[DataFolder], validates: bool
) -> tuple[list[DataFolder], list[list[str]]]:
    """Return the folders that hold pairs out of training, and each folder's validation sets."""
    holding_out = _folders_to_hold_out_of(data, folders) if validates else []
    subsets = [["valid"] if folder in holding_out else [] for folder in folders]
    if validates and not holding_out:
        subsets = _validation_subsets(data, folders)
    if data.corpora or data.columns:
        _check_tables(folders, subsets)
    return holding_out, subsets


def check_one_direction(data: DataConfig, folders: Sequence[DataFolder]) -> None:
    """Refuse folders that take turns and differ in their languages."""
    if not data.corpora and len({folder.direction for folder in folders}) > 1:
        raise UserError(f"the folders of {data.path} differ in their languages. Use data.corpora.")


def _folders_to_hold_out_of(data: DataConfig, folders: Sequence[DataFolder]) -> list[DataFolder]:
    """List the folders that give up training pairs, because no folder has a valid split."""
    validated = folders if data.corpora else folders[:1]
    if data.valid_subsets != ["valid"] or any(folder.has_split("valid") for folder in validated):
        return []
    return [folder for folder in validated if folder.can_hold_out()]


def _check_tables(folders: Sequence[DataFolder], subsets: Sequence[list[str]]) -> None:
    """Refuse a table that gives the same pairs for two directions. Warn of an unused --columns."""
    seen: dict[tuple[str, ...], Direction] = {}
    for folder, names in zip(folders, subsets, strict=True):
        direction, present = folder.direction, filter(folder.has_split, [*folder.shards, *names])
        texts = list(map(folder.text, present)) if is_raw(folder.settings) else []
        for table in (text for text in texts if text.origin):
            earlier = seen.setdefault(table.checksums, direction)
            if earlier != direction and len(set(table.checksums)) > 1:
                raise UserError(
                    f"data.corpora lists {table.origin} for {' to '.join(earlier)} and for "
                    f"{' to '.join(direction)}, but nothing in it says which column is which "
                    "language. Give each entry its source's and its target's column, as in "
                    "columns: [2, 1], or put a header with the languages above the table."
                )
    has_columns = any(folder.settings.columns for folder in folders)
    if has_columns and not (seen or folders[0].settings.monolingual):
        log.warning("--columns has no effect: it picks from a table, and DATA has none")


def _validation_subsets(data: DataConfig, folders: Sequence[DataFolder]) -> list[list[str]]:
    """Name each folder's validation sets. A listed corpus may lack one that another has."""
    if not data.corpora:
        return [data.valid_subsets, *([] for _ in folders[1:])]
    subsets = [list(filter(folder.has_split, data.valid_subsets)) for folder in folders]
    for name in data.valid_subsets:
        if not any(name in names for names in subsets):
            raise UserError(
                f"none of data.corpora has a {name} split. Add one, or --disable-validation."
            )
    return subsets


def corpus_names(data: DataConfig, folders: Sequence[DataFolder]) -> list[str]:
    """Return each folder's given name, or else the shortest that tells the folders apart."""
    paths = [folder.settings.path or "" for folder in folders]
    short = [Path(path).absolute().name for path in paths]
    pairs = ["-".join(folder.direction) for folder in folders]
    choices = [
        short,
        [f"{name}.{pair}" for name, pair in zip(short, pairs, strict=True)],
        [f"{path}.{pair}" for path, pair in zip(paths, pairs, strict=True)],
    ]
    given = [corpus.get("name") for corpus in data.corpora or [{}] * len(folders)]
    for choice in choices:
        names = [name or default for name, default in zip(given, choice, strict=True)]
        name, count = Counter(names).most_common(1)[0]
        if count == 1:
            break
    if count > 1 and data.corpora:
        raise UserError(f"data.corpora has {name} twice. Give it a weight, or another name.")
    return names
