"""Reads the pairs in a Parquet file, a few rows at a time however far the file unpacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipetrain.data.tables.records import (
    Record,
    choose_keys,
    flatten_record,
    key_classifier,
    pairs_from_records,
)
from pipetrain.data.tables.request import NumberedPair, TableRequest
from pipetrain.data.text import MAX_LINE_BYTES, is_compressed, unreadable_error
from pipetrain.errors import UserError
from pipetrain.system.extras import import_extra

# A file stores a repeated cell once, but a batch holds it once for each row.
_BATCH_ROWS = 32
_USUAL_COMPRESSION = 10  # Text packs by less. A column that packs by more is read row by row.
_MAX_COMPRESSION = 200
_LARGE_COLUMN_BYTES = 100 * MAX_LINE_BYTES
_MAX_VALUES_IN_A_ROW = 1000


def read_parquet(path: Path, request: TableRequest) -> Iterator[NumberedPair]:
    """Yield the pairs of a Parquet file, reading only the columns that are needed."""
    if is_compressed(path):
        raise UserError(f"{path} is compressed, but Parquet is read out of order. Unpack it.")
    with _open_parquet(path) as file:
        keys, maps = _schema_keys(file.schema_arrow)

    def values(key: str) -> Iterator[object]:
        column = key if key in keys else key.partition(".")[0]
        return (record.get(key) for record in _read_records(path, [column], maps))

    classify, wanted = key_classifier(values), keys
    if not maps:  # A map's keys are in its rows, not in the schema.
        columns, codes = choose_keys(tuple(keys), classify, request, str(path), "column")
        wanted = [keys[col] for col in (*columns, *codes) if col is not None]
        if not codes:
            request = replace(request, columns=("1", "2", "3")[: len(wanted)])
    records = _read_records(path, wanted, maps)
    if not maps:
        records = ({key: record.get(key) for key in wanted} for record in records)
    return pairs_from_records(enumerate(records, 1), classify, request, f"{path}, row")


def _schema_keys(schema: Any) -> tuple[list[str], list[str]]:
    """List the columns, with a struct's fields as `translation.de`, and those that are maps."""
    types = import_extra("pyarrow", "parquet").types
    keys = [part.name for field in schema for part in field.flatten()]
    maps = [f.name for f in schema if types.is_map(f.type) and f.name.lower() == "translation"]
    return keys, maps


def _read_records(path: Path, columns: Sequence[str], maps: Sequence[str]) -> Iterator[Record]:
    """Yield each row's values in these columns, as a flattened record."""
    with _open_parquet(path) as file:
        row = 1
        for group in range(file.num_row_groups):
            size = _batch_rows(file.metadata.row_group(group), columns, f"{path}, row {row},")
            for batch in file.iter_batches(size, [group], columns, use_threads=False):
                for record in batch.to_pylist():
                    for name in maps:
                        if record.get(name) is not None:
                            record[name] = dict(record[name])
                    yield flatten_record(record)
                row += len(batch)


def _batch_rows(group: Any, columns: Sequence[str], where: str) -> int:
    """Judge from a row group's metadata how many of its rows may be unpacked at once."""
    rows = _BATCH_ROWS
    for chunk in map(group.column, range(group.num_columns)):
        name, size = chunk.path_in_schema, chunk.total_uncompressed_size
        if not any(f"{name}.".startswith(f"{column}.") for column in columns):
            continue
        compression = size / max(chunk.total_compressed_size, 1)
        if size > _LARGE_COLUMN_BYTES and compression > _MAX_COMPRESSION:
            raise UserError(
                f"{where} starts a group whose column {name} unpacks to {size:,} bytes, over the "
                f"limit of {_MAX_COMPRESSION} times its size in the file. Expected sentences."
            )
        if chunk.num_values > _MAX_VALUES_IN_A_ROW * max(group.num_rows, 1):
            raise UserError(
                f"{where} starts a group whose column {name} has lists, over the limit of "
                f"{_MAX_VALUES_IN_A_ROW:,} values in a row. Expected one text in each row."
            )
        if compression > _USUAL_COMPRESSION:
            rows = 1
    return rows


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    """Open a `ParquetFile`, and turn the library's errors into messages that name the file."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # With a buffer, a row group is read piece by piece.
        with (
            path.open("rb") as raw,
            parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield file
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable_error(path, error) from None
        raise UserError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None
