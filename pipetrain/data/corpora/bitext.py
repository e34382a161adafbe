"""A split's text files, and how they are found, checked and turned into ids."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pipetrain.data.corpora.indexed import write_sentences
from pipetrain.data.corpora.split import check_aligned
from pipetrain.data.tables.table import READERS, Table
from pipetrain.data.text import Snapshot, name_and_ending, read_lines
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.data.workers import map_lines
from pipetrain.errors import UserError

UNSUPPORTED_TABLES = ("arrow", "xlf", "xliff", "sdlxliff", "xlsx", "xls", "ods")
"""The endings of tables that are not read."""
TABLE_ENDINGS = (*READERS, *UNSUPPORTED_TABLES)
"""The endings of files that hold both languages, whether or not they can be read."""
OTHER_FORMATS = ("po", "xml", "sgm", "srt", "docx", "pdf", "zip", "tar", "tgz")
REJECTED_SUFFIX = ".rejected"


@dataclass(frozen=True)
class Bitext:
    """Two text files whose lines translate each other."""

    source: Path
    target: Path
    origin: str = field(default="", compare=False)
    """The user's files, if these two were made from them."""
    rejected: Path | None = None
    """A third file, with a worse translation of each source, if --preference reads one."""

    @classmethod
    def find(cls, prefix: Path, source_lang: str, target_lang: str) -> "Bitext":
        """Find PREFIX.SOURCE and PREFIX.TARGET, plain or compressed."""
        files = []
        for lang in (source_lang, target_lang):
            if not (paths := find_text_files(prefix, lang)):
                raise UserError(
                    f"found no {prefix}.{lang}, plain or compressed. "
                    "Check the path and the languages (-s, -t)."
                )
            files.append(only_file(paths))
        return cls(files[0], files[1])

    @classmethod
    def from_prefix(cls, prefix: Path, langs: Direction, origin: str = "") -> "Bitext":
        """Name two files that are made from others, and need not exist yet."""
        return cls(Path(f"{prefix}.{langs[0]}"), Path(f"{prefix}.{langs[1]}"), origin)

    @classmethod
    def from_table(cls, table: Table, prefix: Path) -> "Bitext":
        """Name the files that `write_table` has made under this prefix."""
        text = cls.from_prefix(prefix, table.langs, table.name)
        rejected = rejected_path(text.target)
        return replace(text, rejected=rejected) if rejected.exists() else text

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files of the source, the target and, if there is one, the rejected translation."""
        return self.source, self.target, *filter(None, [self.rejected])

    @property
    def name(self) -> str:
        """The user's name for the text, for messages."""
        return self.origin or " and ".join(map(str, dict.fromkeys((self.source, self.target))))

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(*self.paths)

    @property
    def checksums(self) -> tuple[str, ...]:
        """The checksums of `paths`, as they were when this was first asked for."""
        return self._snapshot.checksums

    @cached_property
    def size(self) -> tuple[int, int]:
        """The numbers of pairs and of characters. Files of unequal length are refused."""
        source, target = (
            np.fromiter(map(len, read_lines(path)), np.int32) for path in (self.source, self.target)
        )
        check_aligned(self.source, len(source), self.target, len(target))
        if self.rejected:
            lines = sum(1 for _ in read_lines(self.rejected))
            check_aligned(self.source, len(source), self.rejected, lines)
        return len(source), int(source.sum(dtype=np.int64) + target.sum(dtype=np.int64))

    def check(self) -> None:
        """Find any fault in the text now, ahead of the slow work."""
        _ = self.checksums, self.size

    def check_unchanged(self) -> None:
        """Refuse files that changed since `checksums` was taken."""
        self._snapshot.check_unchanged()

    def binarize(
        self, tokenizer: Tokenizer, source: Path, target: Path | None, workers: int | None
    ) -> None:
        """Write each side's `.bin` and `.idx` files under its prefix. None skips the target.

        The rejected translations go under `rejected_path` of the target's prefix.
        """
        encode_target, target_side = tokenizer.encode_target, tokenizer.vocabulary.target
        for text, prefix, encode, side in (
            (self.source, source, tokenizer.encode_source, tokenizer.vocabulary.source),
            (self.target, target, encode_target, target_side),
            (self.rejected, target and rejected_path(target), encode_target, target_side),
        ):
            if text is None or prefix is None:
                continue
            blocks = map_lines(
                partial(_encode_lines, encode),
                read_lines(text),
                label=f"encoding {text.name}",
                total=self.size[0],
                workers=workers,
                slow=tokenizer.uses_moses,
            )
            write_sentences(prefix, side.size, blocks)


def write_table(table: Table, prefix: Path) -> None:
    """Write a table's columns as plain files, which `Bitext.from_table` then names."""
    text = Bitext.from_prefix(prefix, table.langs)
    rejected = rejected_path(text.target) if table.with_rejected else None
    table.write(text.source, text.target, rejected)


def rejected_path(target: Path) -> Path:
    """Name the rejected translations after the targets: train.rejected.en for train.en."""
    return target.with_suffix(f"{REJECTED_SUFFIX}{target.suffix}")


def find_text_files(prefix: Path, lang: str) -> list[Path]:
    """List PREFIX.LANG and its compressed forms.

    An .xz or .bz2 beside a plain or .gz file is left out, as the download that it came from.
    """
    for ends in (("", ".gz", ".GZ", ".Gz", ".gZ"), (".xz", ".XZ", ".bz2", ".BZ2")):
        paths: list[Path] = []
        for path in (Path(f"{prefix}.{lang}{end}") for end in ends):
            # Some file systems find one file under each spelling.
            if path.is_file() and not any(map(path.samefile, paths)):
                paths.append(path)
        if paths:
            break
    return paths


def only_file(paths: list[Path]) -> Path:
    """Return the one path, and refuse several."""
    if len(paths) > 1:
        raise UserError(f"found both {paths[0]} and {paths[1]}. Remove the one you do not mean.")
    return paths[0]


def unsupported_format_error(path: Path) -> UserError:
    """Make the error for a file that exists, but whose name says nothing that can be read."""
    ending = name_and_ending(path)[1]
    if ending.lower() in (*UNSUPPORTED_TABLES, *OTHER_FORMATS):
        return UserError(
            f"{path} is in the {ending.upper()} format, which pipetrain does not read. "
            "Save it as TSV, CSV, JSON lines, Parquet or TMX."
        )
    return UserError(
        f"the name of {path} ends in neither a language nor a table's format. If it holds both "
        "languages, end it in .tsv, .csv, .jsonl, .parquet or .tmx. If it holds one, end it and "
        "its translation's in the languages of -s and -t, as in train.de and train.en."
    )


def check_languages(source: str, target: str) -> None:
    """Refuse languages that cannot serve as the endings of two different files."""
    if source == target:
        raise UserError(
            f"-s and -t are both {source!r}. They are the endings of the two sides' files, "
            "so give each side its own, such as src and tgt."
        )
    for lang in (source, target):
        if "/" in lang:
            raise UserError(f"found the language {lang!r}, expected a file ending such as de.")


def _encode_lines(
    encode: Callable[[str], np.ndarray], lines: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all lines, end to end, and each line's number of ids."""
    sentences = [encode(line) for line in lines]
    return np.concatenate(sentences).astype(np.uint32), np.array([len(ids) for ids in sentences])
