"""The pairs in records that have a key for each language, and the reader of JSON lines."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pipetrain.data.tables.columns import (
    choose_columns,
    code_columns,
    is_other_way_round,
    other_languages,
)
from pipetrain.data.tables.contents import Content, content_of
from pipetrain.data.tables.request import Columns, Request, Row
from pipetrain.data.text import not_utf8_error, read_lines
from pipetrain.errors import UserError

Record = dict[str, Any]

_MOST_LAYOUTS = 1000
# A number is a sentence as it was typed. pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_jsonl(path: Path, request: Request) -> Iterator[Row]:
    def values(key: str) -> Iterator[object]:
        return (record.get(key) for _, record in _objects(path))

    return record_pairs(_objects(path), key_contents(values), request, f"{path}, line")


def flattened(record: Record) -> Record:
    """Turn {"translation": {"de": ...}} into {"translation.de": ...}."""
    if dict not in map(type, record.values()):
        return record
    flat: Record = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update((f"{key}.{inner}", text) for inner, text in value.items())
        else:
            flat[key] = value
    return flat


def key_contents(values: Callable[[str], Iterable[object]]) -> Callable[[str], Content]:
    """Make a function that judges a key by its `values`, once."""

    def as_cell(value: object) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        # Other kinds count as empty, so that reading one reports it with its place.
        return str(value) if isinstance(value, str | int | float) else ""

    return functools.cache(lambda key: content_of(map(as_cell, values(key))))


def record_pairs(
    records: Iterable[tuple[int, Record]],
    contents: Callable[[str], Content],
    request: Request,
    place: str,
) -> Iterator[Row]:
    """Yield each flat record's pair. Records may differ in their keys."""
    layouts: dict[tuple[str, ...], tuple[Columns, list[int]]] = {}
    for number, record in records:
        if (keys := tuple(record)) not in layouts:
            if len(layouts) > _MOST_LAYOUTS:
                layouts.clear()
            try:
                layouts[keys] = choose_keys(keys, contents, request, f"{place} {number},", "key")
            except UserError:
                if record and record.get("translation", "") is not None:
                    raise
                yield number, "", ""  # An empty record, or one whose pair is null.
                continue
        (source, target), code_keys = layouts[keys]
        values = list(record.values())
        pair = ["" if at is None else values[at] for at in (source, target)]
        if type(pair[0]) is not str or type(pair[1]) is not str:
            pair = [_text(value, f"{place} {number},") for value in pair]
        if code_keys:
            codes = tuple(str(values[at]) for at in code_keys)
            if (reverse := is_other_way_round(codes, request.langs)) is None:
                raise other_languages(f"{place} {number},", codes, request)
            pair = pair[::-1] if reverse else pair
        yield number, pair[0], pair[1]


def choose_keys(
    keys: tuple[str, ...],
    contents: Callable[[str], Content],
    request: Request,
    where: str,
    kind: str,
) -> tuple[Columns, list[int]]:
    """Return the places of the two sides, and of their language codes if the records give them."""

    def contents_at(at: int) -> Content:
        return contents(keys[at])

    columns = choose_columns(keys, request, contents_at, where, kind)
    codes = [] if request.columns else code_columns(keys, columns, request.langs, contents_at)
    return columns, codes


def _objects(path: Path) -> Iterator[tuple[int, Record]]:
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
        yield number, flattened(record)


def _text(value: object, where: str) -> str:
    if isinstance(value, bytes):  # Older writers of Parquet mark no column as text.
        try:
            return value.decode("utf-8")
        except UnicodeDecodeError as error:
            raise not_utf8_error(where, error) from None
    if value is None or isinstance(value, str):
        return value or ""
    raise UserError(
        f"{where} has {repr(value)[:40]} where a sentence is expected. "
        "Give each language one text in each record."
    )
