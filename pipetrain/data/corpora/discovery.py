"""Finds a folder's languages and splits by the names of its files."""

import functools
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.corpora.bitext import (
    OTHER_FORMATS,
    REJECTED_SUFFIX,
    TABLE_ENDINGS,
    UNSUPPORTED_TABLES,
    Bitext,
    check_languages,
    find_text_files,
    only_file,
    unsupported_format_error,
    write_table,
)
from pipetrain.data.corpora.split import MissingSplit
from pipetrain.data.tables.table import READERS, Table
from pipetrain.data.text import name_and_ending, refuse_unreadable
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

_NOT_LANGUAGES = (*TABLE_ENDINGS, "txt", "zip", "log", "sh", "py", "yaml", "bak")
_VALID_ALIASES = ("val", "dev", "validation")
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(-[0-9a-f]+)?")


@dataclass
class _SplitFiles:
    """The files of one split: prefixes of plain text, and tables."""

    prefixes: set[str] = field(default_factory=set)
    tables: list[Path] = field(default_factory=list)
    names_languages: bool = False
    """Whether the files' names have the language pair, as news.de-en.de has."""


def split_endings(folder: Path, split: str) -> list[str]:
    """List the endings of a split's files, which are languages or table formats."""
    files = [name_and_ending(path) for path in folder.iterdir()]
    if endings := {ending for name, ending in files if _without_part(name) == split}:
        return sorted(endings)
    paired = [(name.rpartition("."), ending) for name, ending in files]
    sides = [
        (stem, ending)
        for (stem, _, pair), ending in paired
        if "-" in pair and (ending in pair.split("-") or ending.lower() in READERS)
    ]
    stems = {stem for stem, _ in sides}
    split = _resolve_split_name(split, stems, paired=stems)
    return sorted({ending for stem, ending in sides if stem == split})


def find_languages(folder: Path, data: DataConfig, model: Tokenizer | None) -> tuple[str, str]:
    """Return the source and the target language, from the flags, the model or the files' names."""
    source, target = data.source_lang, data.target_lang
    if model:
        source, target = source or model.source_lang, target or model.target_lang
    split = data.train_subset
    endings = split_endings(folder, split)
    langs = [end for end in endings if end.lower() not in _NOT_LANGUAGES]
    others = [lang for lang in langs if lang not in (source, target)]
    if len(others) == 1 and (source or target):
        source, target = source or others[0], target or others[0]
    if len(langs) < 2 and not (source and target):
        _refuse_unsupported(folder, split, ())
        if tables := [end for end in endings if end.lower() in READERS]:
            raise UserError(
                f"{folder} holds both languages in one {tables[0].upper()} file. Say which to "
                "translate into which, for example -s de -t en."
            )
        names = ", ".join(f"{split}.{end}" for end in endings)
        raise UserError(
            f"{folder} holds {f'only {names}' if names else 'no data'}. Expected text such as "
            f"{split}.de and {split}.en or {split}.tsv, or what pipetrain prepare or "
            "fairseq-preprocess wrote."
        )
    if not (source and target):
        raise UserError(
            f"{folder} holds text in {', '.join(langs)}. Say which to translate into which, "
            f"for example -s {langs[0]} -t {langs[-1]}."
        )
    check_languages(source, target)
    return source, target


def find_split(
    folder: Path,
    name: str,
    source: str,
    target: str,
    columns: Sequence[str] | None = None,
    with_rejected: bool = False,
) -> Bitext:
    """Find a split's text files. A table is converted once, into such files in the cache.

    `with_rejected` adds the rejected translations, if the split has any.
    """
    langs = source, target
    splits = _list_splits(folder, langs)
    paired = [stem for stem, files in splits.items() if files.names_languages]
    if (stem := _resolve_split_name(name, splits, paired)) not in splits:
        _refuse_unsupported(folder, name, langs)
        raise MissingSplit(
            f"{folder} has no {name}.{source} and {name}.{target}, and no table such as "
            f"{name}.tsv. Its splits in these languages: {', '.join(sorted(splits)) or 'none'}. "
            "Check -s and -t, or add the files."
        )
    if stem not in (name, *_VALID_ALIASES):
        _log_once(logging.INFO, f"using {stem} of {folder} as the {name} split")
    text = _choose_text(folder, stem, splits[stem], langs, tuple(columns or ()))
    if with_rejected:
        text = add_rejected(text, langs, [stem, name])
    if isinstance(text, Bitext):
        return text
    entry = cache_entry(text.key, lambda staging: write_table(text, staging / "text"))
    return Bitext.from_table(text, entry / "text")


def find_lone_sources(folder: Path, name: str, langs: Direction) -> Path | None:
    """Return the file of a split that has sources, and neither their translations nor a table."""
    sources, targets = (find_text_files(folder / name, lang) for lang in langs)
    if not sources or targets or _list_splits(folder, langs)[name].tables:
        return None
    return only_file(sources)


def add_rejected(text: Bitext | Table, langs: Direction, names: Sequence[str]) -> Bitext | Table:
    """Add the rejected translations, if there are any. `names` are what the split may be called."""
    if isinstance(text, Table):
        return replace(text, with_rejected=True)
    for name in (name_and_ending(text.target)[0], *names):
        if paths := find_text_files(text.target.parent / f"{name}{REJECTED_SUFFIX}", langs[1]):
            return replace(text, rejected=only_file(paths))
    return text


def no_rejected_error(text: Bitext) -> UserError:
    """Make the error for training text that lacks what --preference needs."""
    if name_and_ending(Path(text.origin))[1].lower() in READERS:
        return UserError(
            f"--preference needs rejected translations, but found none in {text.origin}. Add a "
            "column or key `rejected`, or name the source, the target and the rejected translation "
            "with --columns A,B,C."
        )
    name, lang = name_and_ending(text.target)
    return UserError(
        f"--preference needs rejected translations, but found no {name}{REJECTED_SUFFIX}.{lang} "
        f"beside {text.target}. Expected a worse translation for each of its lines."
    )


def find_text(
    prefix: Path, langs: Direction, columns: Sequence[str] | None = None
) -> Bitext | Table | None:
    """Find text by the start of its files' names or by one whole name, or else return None."""
    name, ending = name_and_ending(prefix)
    splits = _list_splits(prefix.parent, langs) if prefix.parent.is_dir() else {}
    if prefix.is_file() and ending.lower() in READERS:
        return Table((prefix,), langs, tuple(columns or ()))
    for stem in (prefix.name, name) if prefix.is_file() and ending in langs else (prefix.name,):
        if stem in splits:
            return _choose_text(prefix.parent, stem, splits[stem], langs, tuple(columns or ()))
    if prefix.is_file() and columns and ending.lower() not in (*UNSUPPORTED_TABLES, *OTHER_FORMATS):
        return Table((prefix,), langs, tuple(columns))
    if prefix.is_file():
        raise unsupported_format_error(prefix)
    if prefix.parent.is_dir():
        _refuse_unsupported(prefix.parent, prefix.name, langs)
    return None


def _list_splits(folder: Path, langs: Direction) -> dict[str, _SplitFiles]:
    """Group a folder's files by split. OPUS's news.de-en.de counts for news.de-en and for news."""
    with refuse_unreadable(folder):
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    pairs = "-".join(langs), "-".join(reversed(langs))
    splits: dict[str, _SplitFiles] = {}
    for path in paths:
        name, ending = name_and_ending(path)
        if not name or not (ending in langs or ending.lower() in READERS):
            continue
        short, _, pair = name.rpartition(".")
        stems = [name if ending in langs else _without_part(name)]
        for stem in [*stems, short] if short and pair in pairs else stems:
            files = splits.setdefault(stem, _SplitFiles())
            files.names_languages |= stem == short
            if ending in langs:
                files.prefixes.add(name)
            else:
                files.tables.append(path)
    return splits


def _resolve_split_name(name: str, stems: Collection[str], paired: Collection[str]) -> str:
    """Return what a published corpus calls the split `name`, such as dev for valid.

    `paired` are the stems whose files' names have the language pair.
    """
    if name in stems:
        return name
    stems, paired = (
        [stem for stem in group if not stem.endswith(REJECTED_SUFFIX)] for group in (stems, paired)
    )
    candidates = []
    if name == "valid":
        candidates = [stem for stem in _VALID_ALIASES if stem in stems][:1]
    elif name == "test":  # Multi30k, for one, has test_2016_flickr.
        candidates = [stem for stem in stems if stem.startswith("test")]
        candidates = [stem for stem in candidates if stem.rpartition(".")[0] not in paired]
    elif name == "train":
        candidates = [stem for stem in paired if not re.search("train|valid|test|dev|^val$", stem)]
    return candidates[0] if len(candidates) == 1 else name


def _choose_text(
    folder: Path, stem: str, files: _SplitFiles, langs: Direction, columns: tuple[str, ...]
) -> Bitext | Table:
    """Pick a split's plain files or else its table, which is often what they were made from."""
    prefixes = [stem] if stem in files.prefixes else sorted(files.prefixes)
    if f"{stem}.{langs[0]}-{langs[1]}" in prefixes:
        prefixes = [f"{stem}.{langs[0]}-{langs[1]}"]
    if prefixes:
        text = Bitext.find(folder / prefixes[0], *langs)
        if files.tables:
            _log_once(logging.WARNING, f"{files.tables[0]} is unused, since {text.name} are there")
        return text
    parts = [_PART.fullmatch(name_and_ending(path)[0]) for path in files.tables]
    if not all(parts):
        return Table((only_file(files.tables),), langs, columns)
    numbers = [(int(part[2]), int(part[3])) for part in parts if part]
    if numbers != [(index, len(parts)) for index in range(len(parts))]:
        raise UserError(
            f"{files.tables[0]} is one of {numbers[0][1]} parts, but {folder} holds {len(parts)}. "
            "Expected each part once: copy them again."
        )
    return Table(tuple(files.tables), langs, columns)


@functools.cache
def _log_once(level: int, message: str) -> None:
    """Log a message once, although a command looks for each split several times."""
    log.log(level, message)


def _without_part(name: str) -> str:
    """Return train for train-00000-of-00002, and any other name as it is."""
    return part[1] if (part := _PART.fullmatch(name)) else name


def _refuse_unsupported(folder: Path, split: str, langs: Collection[str]) -> None:
    """Refuse a file that seems to hold this split, in a format or under a name that is not read."""
    endings = {path: name_and_ending(path) for path in sorted(folder.iterdir()) if path.is_file()}
    if any(name == split and ending.lower() in READERS for name, ending in endings.values()):
        return
    for path, (name, ending) in endings.items():
        # train.txt, train.de.txt, and train_de.txt too.
        stem = re.sub(r"[._-]([^._-]+)$", lambda end: "" if end[1] in langs else end[0], name)
        if stem == split and ending.lower() in UNSUPPORTED_TABLES:
            raise unsupported_format_error(path)
        if stem == split and ending.lower() in (*OTHER_FORMATS, "txt"):  # Perhaps no corpus.
            raise MissingSplit(str(unsupported_format_error(path)))
