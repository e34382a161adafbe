"""A split in one file, as the lines that two plain files would have."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from pipetrain.data.tables.columns import Row
from pipetrain.data.tables.records import read_jsonl, read_parquet
from pipetrain.data.tables.sheets import is_reversed, read_csv, read_tsv
from pipetrain.data.tables.tmx import read_tmx
from pipetrain.data.text import MAX_LINE_BYTES, changed, checksum, name_and_ending
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

READERS: dict[str, Callable[[Path, Direction], Iterator[Row]]] = {
    "tsv": read_tsv,
    "csv": read_csv,
    **dict.fromkeys(("jsonl", "ndjson", "json"), read_jsonl),
    "parquet": read_parquet,
    "tmx": read_tmx,
}
"""By a file's ending."""

_VERSION = 1  # Raised when a reader's result changes, since the cache holds the old ones.
_LINE_END = re.compile("[\r\n]")
_PADDING = " \t\0\ufeff"


@dataclass(frozen=True)
class Table:
    paths: tuple[Path, ...]
    """One file, or the numbered parts that the Hugging Face hub cuts it into."""
    langs: Direction

    @cached_property
    def checksums(self) -> tuple[str, ...]:
        return tuple(map(checksum, self.paths))

    @property
    def name(self) -> str:
        return str(self.paths[0])

    @property
    def key(self) -> tuple[object, ...]:
        """All that its pairs depend on."""
        layouts = [(_ending(path), is_reversed(path, self.langs)) for path in self.paths]
        return _VERSION, self.checksums, layouts, self.langs

    def pairs(self) -> Iterator[tuple[bytes, bytes]]:
        for path in self.paths:
            for number, source, target in READERS[_ending(path)](path, self.langs):
                pair = _line(source, path, number), _line(target, path, number)
                if pair[0] or pair[1]:
                    yield pair

    def write(self, source: Path, target: Path) -> None:
        before, count = self.checksums, 0
        with source.open("wb") as sources, target.open("wb") as targets:
            label = f"reading {self.paths[0].name}"
            for pair in tqdm(self.pairs(), label, leave=False, unit=" pairs", disable=None):
                sources.write(pair[0] + b"\n")
                targets.write(pair[1] + b"\n")
                count += 1
        for path, digest in zip(self.paths, before, strict=True):
            if checksum(path) != digest:
                raise changed(path)
        if not count:
            raise UserError(f"found no text in {self.name}. Expected sentence pairs.")


def _ending(path: Path) -> str:
    return name_and_ending(path)[1].lower()


def _line(cell: str, path: Path, number: int) -> bytes:
    if "\n" in cell or "\r" in cell:
        cell = " ".join(filter(None, (part.strip(_PADDING) for part in _LINE_END.split(cell))))
    try:
        if len(line := cell.strip(_PADDING).encode()) <= MAX_LINE_BYTES:
            return line
        fault = f"a cell over the limit of {MAX_LINE_BYTES:,} bytes. Split it into sentences"
    except UnicodeEncodeError as error:
        fault = f"{cell.strip(_PADDING)[error.start]!a}, which is no character. Correct the text"
    unit = "row" if _ending(path) == "parquet" else "line"
    raise UserError(f"{path}, {unit} {number}, has {fault}.")
