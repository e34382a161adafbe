"""Reads a split that lies in one table, as the lines that two plain files would have."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from pipetrain.data.tables.layout import name_is_reversed
from pipetrain.data.tables.parquet import read_parquet
from pipetrain.data.tables.records import read_jsonl
from pipetrain.data.tables.request import REJECTED, SOURCE, TARGET, NumberedPair, TableRequest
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
_FLAGS = {b"", b"0", b"1", b"true", b"false", b"yes", b"no"}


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
    with_rejected: bool = False
    """Whether to read rejected translations too, if the table has any."""

    @property
    def _request(self) -> TableRequest:
        return TableRequest(self.langs, self.columns, self.sides, self.with_rejected)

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
        key = _VERSION, self.checksums, layouts, self.langs, self.columns, self.sides
        return (*key, "rejected") if self.with_rejected else key

    def pairs(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each source and target as one line of UTF-8, without its line end."""
        return ((row[SOURCE], row[TARGET]) for row in self._rows())

    def _rows(self) -> Iterator[list[bytes]]:
        """Yield the lines of `pairs`, and after them the rejected translation's if it is wanted."""
        request, width = self._request, 3 if self.with_rejected else 2
        for path in self.paths:
            for number, *cells in READERS.get(_ending(path), read_tsv)(path, request):
                row = [_cell_as_line(cell, path, number) for cell in cells]
                if row[SOURCE] or row[TARGET] or not request.is_pair:
                    yield row + [b""] * (width - len(row))

    def write(self, source: Path, target: Path, rejected: Path | None = None) -> None:
        """Write the sides as plain files. A table that changes meanwhile is refused.

        The file `rejected` is left only if the table has rejected translations.
        """
        snapshot, sizes, has_only_flags = self._snapshot, [0, 0, 0], True
        with ExitStack() as stack:
            paths = filter(None, (source, target, rejected))
            files = [stack.enter_context(path.open("wb")) for path in paths]
            label = f"reading {self.paths[0].name}"
            for row in tqdm(self._rows(), label, leave=False, unit=" pairs", disable=None):
                for side, line in enumerate(row):
                    files[side].write(line + b"\n")
                    sizes[side] += len(line)
                if rejected and has_only_flags:
                    has_only_flags = row[REJECTED].lower() in _FLAGS
        snapshot.check_unchanged()
        self.check_filled(sizes[:REJECTED])
        if rejected and not sizes[REJECTED]:
            rejected.unlink()
        elif rejected and has_only_flags and not self.columns[REJECTED:]:
            raise UserError(
                f"the column rejected of {self.name} only says yes or no, but --preference "
                f"expects a translation there. {self._request.advice}"
            )

    def check_filled(self, sizes: Sequence[int]) -> None:
        """Refuse a side that is empty in every row. `sizes` are the two sides' lengths."""
        if not any(sizes):
            raise UserError(f"found no text in {self.name}. Expected sentence pairs.")
        request = self._request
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
