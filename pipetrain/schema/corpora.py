"""Checking an entry of `data.corpora`."""

import contextlib
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from pipetrain.errors import UserError, did_you_mean

_FIELDS = ("path", "source_lang", "target_lang", "columns", "source_prefix", "weight", "name")
EXAMPLE = "{path: news, source_lang: en, target_lang: de, weight: 2}"


def check_corpus(entry: Any, label: str) -> dict[str, Any]:
    """Return the entry with its weight as a number, and without its empty fields."""
    if not isinstance(entry, Mapping):
        raise UserError(f"{label} is {reprlib.repr(entry)}, but must be such as {EXAMPLE}.")
    for name in entry:
        if name not in _FIELDS:
            raise UserError(
                f"{label} has {name}, but takes {', '.join(_FIELDS)}."
                + did_you_mean(str(name), _FIELDS)
            )
    fields = {name: value for name, value in entry.items() if value is not None}
    if fields.get("source_prefix") == "null":  # On the command line, every scalar is text.
        del fields["source_prefix"]
    if "path" not in fields:
        raise UserError(f"{label} has no path. Expected such as {EXAMPLE}.")
    for name, value in fields.items():
        if name == "weight":
            fields[name] = _parse_weight(value, label)
        elif name == "columns":
            fields[name] = _parse_columns(value, label)
        elif not (isinstance(value, str) and (value or name == "source_prefix")):
            raise UserError(
                f"the {name} of {label} is {reprlib.repr(value)}, but must be text. "
                "Put it in quotes."
            )
    return fields


def _parse_columns(value: Any, label: str) -> list[str]:
    """Return the source's and the target's column, from a list or from text such as "2,1".

    A third column has the rejected translations.
    """
    names = value.split(",") if isinstance(value, str) else value
    is_list = isinstance(names, list | tuple) and len(names) in (2, 3)
    if is_list and all(type(name) in (str, int) and str(name).strip() for name in names):
        return [str(name).strip() for name in names]
    raise UserError(
        f"the columns of {label} are {reprlib.repr(value)}, but must be the source's and the "
        "target's, such as [2, 1] or [question, answer]."
    )


def _parse_weight(value: Any, label: str) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    raise UserError(f"the weight of {label} is {reprlib.repr(value)}, but must be above 0.")
