"""The pairs in JSON lines and Parquet, whose records have a key for each language."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipetrain.data.tables.columns import Row, find_columns, lacking
from pipetrain.data.text import is_compressed, read_lines, unreadable
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError
from pipetrain.extras import import_extra

_NESTED = "translation"
_BATCH_ROWS = 1024
_MOST_LAYOUTS = 1000
# A number is a sentence as it was typed. pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_jsonl(path: Path, langs: Direction) -> Iterator[Row]:
    return _pairs(_objects(path), langs, f"{path}, line")


def read_parquet(path: Path, langs: Direction) -> Iterator[Row]:
    return _pairs(enumerate(_parquet_records(path, langs), 1), langs, f"{path}, row")


def _objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record, fault = _DECODER.decode(line), f"found {line.strip()[:40]!r}"
        except json.JSONDecodeError as error:
            record, fault = None, f"{error.msg}: column {error.colno}"
        except RecursionError:
            record, fault = None, "it is nested too deeply"
        if not isinstance(record, dict):
            raise UserError(
                f"{path}, line {number}, is not a JSON object ({fault}). Expected one whole "
                "object on each line; jq -c '.[]' makes those from an array."
            )
        yield number, record


def _parquet_records(path: Path, langs: Direction) -> Iterator[dict[str, Any]]:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    if is_compressed(path):
        raise UserError(f"{path} is compressed, but Parquet is read out of order. Unpack it.")
    try:
        # With a buffer, a row group is read piece by piece.
        with (
            path.open("rb") as raw,
            parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            names = file.schema_arrow.names
            found = find_columns(names, langs, str(path))
            columns = [names[at] for at in found if at is not None]
            if len(columns) < 2:
                columns = [name for name in names if name.lower() == _NESTED]
            if not columns:
                raise lacking(str(path), "column", names, found, langs)
            is_map = arrow.types.is_map(file.schema_arrow.field(columns[0]).type)
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    yield dict(record[columns[0]] or ()) if is_map else record
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from None
        raise UserError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _pairs(
    records: Iterable[tuple[int, dict[str, Any]]], langs: Direction, place: str
) -> Iterator[Row]:
    layouts: dict[tuple[str, ...], list[int | None]] = {}

    def columns(record: dict[str, Any], number: int) -> list[int | None]:
        if (keys := tuple(record)) not in layouts:
            if len(layouts) > _MOST_LAYOUTS:
                layouts.clear()
            layouts[keys] = find_columns(list(map(str, keys)), langs, f"{place} {number},")
        return layouts[keys]

    for number, record in records:
        if None in (found := columns(record, number)):
            nested = [value for key, value in record.items() if str(key).lower() == _NESTED]
            if nested and isinstance(nested[0], dict):
                found = columns(record := nested[0], number)
            elif not record or nested == [None]:
                continue
        if found[0] is None or found[1] is None:
            raise lacking(f"{place} {number},", "key", list(map(str, record)), found, langs)
        values = list(record.values())
        source, target = values[found[0]], values[found[1]]
        if type(source) is not str or type(target) is not str:
            source, target = (_text(value, f"{place} {number},") for value in (source, target))
        yield number, source, target


def _text(value: object, where: str) -> str:
    if isinstance(value, bytes):  # Older writers of Parquet mark no column as text.
        return value.decode(errors="surrogateescape")
    if value is None or isinstance(value, str):
        return value or ""
    raise UserError(
        f"{where} has {repr(value)[:40]} where a sentence is expected. "
        "Give each language one text in each record."
    )
