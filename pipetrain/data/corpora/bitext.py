"""A split's two text files: finding them, checking them and turning them into ids."""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pipetrain.data.corpora.indexed import write_sentences
from pipetrain.data.corpora.split import check_aligned
from pipetrain.data.text import (
    GZIP_ENDINGS,
    changed,
    checksum,
    read_lines,
    unreadable,
    without_gzip_ending,
)
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.workers import map_lines
from pipetrain.errors import UserError

TABLES = (
    "tsv",
    "csv",
    "jsonl",
    "json",
    "ndjson",
    "parquet",
    "arrow",
    "tmx",
    "xlf",
    "xliff",
    "xlsx",
)
"""The endings of files that hold both languages."""


@dataclass(frozen=True)
class Bitext:
    source: Path
    target: Path

    @classmethod
    def find(cls, prefix: Path, source_lang: str, target_lang: str) -> "Bitext":
        return cls(_find(prefix, source_lang), _find(prefix, target_lang))

    @cached_property
    def checksums(self) -> tuple[str, str]:
        _ = self._first_stamps
        return checksum(self.source), checksum(self.target)

    @cached_property
    def _first_stamps(self) -> list[object]:
        return [_stamp(self.source), _stamp(self.target)]

    @cached_property
    def size(self) -> tuple[int, int]:
        """Pairs and characters."""
        source, target = (
            np.fromiter(map(len, read_lines(path)), np.int32) for path in (self.source, self.target)
        )
        check_aligned(self.source, len(source), self.target, len(target))
        return len(source), int(source.sum(dtype=np.int64) + target.sum(dtype=np.int64))

    def check(self) -> None:
        """Find any fault in the text now, ahead of the slow work."""
        _ = self.checksums, self.size

    def check_unchanged(self) -> None:
        """Since `checksums` was taken. The stamps give away a change that was undone again."""
        paths = self.source, self.target
        for path, digest, stamp in zip(paths, self.checksums, self._first_stamps, strict=True):
            if _stamp(path) != stamp or checksum(path) != digest:
                raise changed(path)

    def binarize(
        self, tokenizer: Tokenizer, source: Path, target: Path, workers: int | None
    ) -> None:
        """Write `.bin` and `.idx` files with these two prefixes."""
        for text, prefix, encode, side in (
            (self.source, source, tokenizer.encode_source, tokenizer.vocabulary.source),
            (self.target, target, tokenizer.encode_target, tokenizer.vocabulary.target),
        ):
            blocks = map_lines(
                partial(_encode, encode),
                read_lines(text),
                label=f"encoding {text.name}",
                total=self.size[0],
                workers=workers,
                slow=tokenizer.is_slow,
            )
            write_sentences(prefix, side.size, blocks)


def text_files(prefix: Path, lang: str) -> list[Path]:
    found: list[Path] = []
    for end in ("", *GZIP_ENDINGS):
        # Some file systems find one file under each spelling.
        if (path := Path(f"{prefix}.{lang}{end}")).is_file() and not any(map(path.samefile, found)):
            found.append(path)
    return found


def name_and_ending(path: Path) -> tuple[str, str]:
    """train and de, for train.de.gz."""
    name, _, ending = without_gzip_ending(path.name).rpartition(".")
    return name, ending


def refuse_tables(prefix: Path) -> None:
    """For a split whose two files were not found. `prefix` may be a whole file's name too."""
    for path in sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}*")):
        name, ending = name_and_ending(path)
        if ending.lower() in TABLES and prefix.name in (name, path.name):
            raise UserError(
                f"{path} is a {ending.upper()} file, and pipetrain reads only plain text, with one "
                f"file for each language. Write its two sides to files such as {name}.de and "
                f"{name}.en, one sentence on each line."
            )


def check_languages(source: str, target: str) -> None:
    if source == target:
        raise UserError(
            f"-s and -t are both {source!r}. They are the endings of the two sides' files, "
            "so give each side its own, such as src and tgt."
        )
    for lang in (source, target):
        if "/" in lang:
            raise UserError(f"found the language {lang!r}, expected a file ending such as de.")


def _find(prefix: Path, lang: str) -> Path:
    found = text_files(prefix, lang)
    if not found:
        refuse_tables(prefix)
        raise UserError(
            f"found no {prefix}.{lang}, plain or .gz. Check the path and the languages (-s, -t)."
        )
    if len(found) > 1:
        raise UserError(f"found both {found[0]} and {found[1]}. Remove the one you do not mean.")
    return found[0]


def _stamp(path: Path) -> object:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except OSError as error:
        raise unreadable(path, error) from None


def _encode(encode: Callable[[str], np.ndarray], lines: list[str]) -> tuple[np.ndarray, np.ndarray]:
    sentences = [encode(line) for line in lines]
    return np.concatenate(sentences).astype(np.uint32), np.array([len(ids) for ids in sentences])
