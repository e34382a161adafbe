"""Declaring a setting once, for the config, the command line and the docs."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any


def option(
    default: Any,
    help: str,
    *,
    flags: Sequence[str] = (),
    kind: Any = None,
    choices: Sequence[str] = (),
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
) -> Any:
    """A config key. Without `flags`, its flag is its name with dashes.

    A key that takes a word or a number is annotated `Any`: `choices` has the words and `kind` the
    other type. The bounds of a list hold for each entry.
    """
    metadata = {
        "help": help,
        "flags": tuple(flags),
        "kind": kind,
        "choices": tuple(choices),
        "low": low,
        "above": above,
        "high": high,
    }
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
