"""Reads pairs from records that have a key for each language, and records from JSON lines."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pipetrain.data.tables.columns import (
    choose_columns,
    choose_rejected,
    language_code_columns,
    order_by_codes,
)
from pipetrain.data.tables.contents import Content, classify_column
from pipetrain.data.tables.request import Columns, NumberedPair, TableRequest
from pipetrain.data.text import not_utf8_error, read_lines
from pipetrain.errors import UserError

Record = dict[str, Any]

_MAX_LAYOUTS = 1000
# A number is a sentence as it was typed. pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_jsonl(path: Path, request: TableRequest) -> Iterator[NumberedPair]:
    """Yield the pairs of a file that has one JSON object on each line."""

    def values(key: str) -> Iterator[object]:
        return (record.get(key) for _, record in _json_records(path))

    return pairs_from_records(_json_records(path), key_classifier(values), request, f"{path}, line")


def flatten_record(record: Record) -> Record:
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


def key_classifier(values: Callable[[str], Iterable[object]]) -> Callable[[str], Content]:
    """Make a cached function that classifies a key by the `values` that it has."""

    def as_cell(value: object) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        # Other kinds count as empty, so that reading one reports it with its place.
        return str(value) if isinstance(value, str | int | float) else ""

    return functools.cache(lambda key: classify_column(map(as_cell, values(key))))


def pairs_from_records(
    records: Iterable[tuple[int, Record]],
    classify: Callable[[str], Content],
    request: TableRequest,
    place: str,
) -> Iterator[NumberedPair]:
    """Yield each flat record's pair. Records may differ in their keys."""
    layouts: dict[tuple[str, ...], tuple[Columns, list[int]]] = {}
    for number, record in records:
        if (keys := tuple(record)) not in layouts:
            if len(layouts) > _MAX_LAYOUTS:
                layouts.clear()
            try:
                layouts[keys] = choose_keys(keys, classify, request, f"{place} {number},", "key")
            except UserError:
                if record and record.get("translation", "") is not None:
                    raise
                yield number, "", ""  # The record is empty, or its pair is null.
                continue
        columns, code_keys = layouts[keys]
        values = list(record.values())
        pair = ["" if col is None else values[col] for col in columns]
        if type(pair[0]) is not str or type(pair[1]) is not str or pair[2:]:
            pair = [_as_sentence(value, f"{place} {number},") for value in pair]
        if code_keys:
            codes = tuple(str(values[col]) for col in code_keys)
            pair = order_by_codes(pair, codes, request, f"{place} {number},")
        yield number, *pair


def choose_keys(
    keys: tuple[str, ...],
    classify: Callable[[str], Content],
    request: TableRequest,
    where: str,
    kind: str,
) -> tuple[Columns, list[int]]:
    """Return the indices of the two sides' keys, and of their language codes' if there are any.

    The key of the rejected translation follows the sides', if it is wanted and there is one.
    """

    def classify_at(col: int) -> Content:
        return classify(keys[col])

    columns = choose_columns(keys, request, classify_at, where, kind)
    codes = language_code_columns(keys, columns, request, classify_at)
    rejected = choose_rejected(keys, columns, request, where, kind)
    return columns if rejected is None else [*columns, rejected], codes


def _json_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Yield the line number and the flattened record of each line that is not blank."""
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
        yield number, flatten_record(record)


def _as_sentence(value: object, where: str) -> str:
    """Return a record's value as a sentence. A null is an empty one."""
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
