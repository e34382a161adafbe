"""Reads a split that lies in one table, as the lines that two plain files would have."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from pipetrain.data.tables.layout import name_is_reversed
from pipetrain.data.tables.parquet import read_parquet
from pipetrain.data.tables.records import read_jsonl
from pipetrain.data.tables.request import SOURCE, TARGET, NumberedPair, TableRequest
from pipetrain.data.tables.spreadsheet import read_csv, read_tsv
from pipetrain.data.tables.tmx import read_tmx
from pipetrain.data.text import MAX_LINE_BYTES, Snapshot, name_and_ending
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

READERS: dict[str, Callable[[Path, TableRequest], Iterator[NumberedPair]]] = {
    "tsv": read_tsv,
    "csv": read_csv,
    **dict.fromkeys(("jsonl", "ndjson", "json"), read_jsonl),
    "parquet": read_parquet,
    "tmx": read_tmx,
}
"""The reader for each file ending."""

_VERSION = 2  # Raised when a reader's result changes, since the cache holds the old ones.
_LINE_END = re.compile("[\r\n]")
_PADDING = " \t\0\ufeff"


@dataclass(frozen=True)
class Table:
    """A file that holds both languages, and what to read from it."""

    paths: tuple[Path, ...]
    """One file, or the numbered parts that the Hugging Face hub cuts it into."""
    langs: Direction
    columns: tuple[str, ...] = ()
    """The value of --columns. With it, a file of an unknown ending is read as TSV."""
    sides: tuple[int, ...] = (SOURCE, TARGET)
    """The sides to read. With only one, the other is empty and every row is kept."""

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(*self.paths)

    @property
    def checksums(self) -> tuple[str, ...]:
        return self._snapshot.checksums

    @property
    def name(self) -> str:
        return str(self.paths[0])

    @property
    def key(self) -> tuple[object, ...]:
        """Everything that the pairs depend on, for a fingerprint."""
        layouts = [(_ending(path), name_is_reversed(path, self.langs)) for path in self.paths]
        return _VERSION, self.checksums, layouts, self.langs, self.columns, self.sides

    def pairs(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each source and target as one line of UTF-8, without its line end."""
        request = TableRequest(self.langs, self.columns, self.sides)
        for path in self.paths:
            for number, source, target in READERS.get(_ending(path), read_tsv)(path, request):
                pair = _cell_as_line(source, path, number), _cell_as_line(target, path, number)
                if pair[0] or pair[1] or not request.is_pair:
                    yield pair

    def write(self, source: Path, target: Path) -> None:
        """Write the two sides as plain files. A table that changes meanwhile is refused."""
        snapshot, sizes = self._snapshot, [0, 0]
        with source.open("wb") as sources, target.open("wb") as targets:
            label = f"reading {self.paths[0].name}"
            for pair in tqdm(self.pairs(), label, leave=False, unit=" pairs", disable=None):
                sources.write(pair[0] + b"\n")
                targets.write(pair[1] + b"\n")
                sizes[SOURCE] += len(pair[0])
                sizes[TARGET] += len(pair[1])
        snapshot.check_unchanged()
        self.check_filled(sizes)

    def check_filled(self, sizes: Sequence[int]) -> None:
        """Refuse a side that is empty in every row. `sizes` are the two sides' lengths."""
        if not any(sizes):
            raise UserError(f"found no text in {self.name}. Expected sentence pairs.")
        request = TableRequest(self.langs, self.columns, self.sides)
        for side in self.sides:
            if not sizes[side]:
                name = request.column(side) if self.columns else f"for {self.langs[side]}"
                raise UserError(
                    f"the column {name} of {self.name} is empty in every row. Fill it, or: "
                    + request.advice
                )


def _ending(path: Path) -> str:
    return name_and_ending(path)[1].lower()


def _cell_as_line(cell: str, path: Path, number: int) -> bytes:
    """Encode a cell as one stripped line, with spaces for its line breaks."""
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
