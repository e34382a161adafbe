"""Dataclasses that a key of the config holds as JSON text."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

T = TypeVar("T")


def changed_fields_as_json(value: Any, defaults: Any) -> str:
    """Return a JSON object of the fields in which the dataclass `value` differs from `defaults`."""
    return json.dumps({k: v for k, v in asdict(value).items() if v != getattr(defaults, k)})


def parse_fields(text: str, defaults: T, is_valid: Callable[[T], bool]) -> T | None:
    """Return the dataclass that the text describes, or None if a name, type or value is wrong."""
    try:
        value = type(defaults)(**json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return None
    has_types = all(type(v) is type(getattr(defaults, k)) for k, v in vars(value).items())
    return value if has_types and is_valid(value) else None
