"""Hydra's sweeps: `key=a,b` and `key=range(1,4)` stand for one run with each value."""

import itertools
import json
import re

from pipetrain.errors import UserError
from pipetrain.schema import KEYS

MAX_RUNS = 1000

_LEFT_ALONE = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\$\{[^}]*\}|range\([^)]*\)"""
_NOT_TEXT_TO_HYDRA = r"[-+]?[\d.][\d_.e+-]*|[-+]?inf|nan|true|false|null"


def sweep_values(override: str) -> list[str] | None:
    """Return a sweep's values as they would be typed, or None if `key=value` has only one."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import QuotedString
    from hydra.errors import HydraException

    name, _, text = override.lstrip("+").partition("=")
    kind = KEYS[name].kind if name in KEYS else str  # The choice in a group is text too.
    if kind in (str, dict):
        text = _quote_numbers(text, openers=",([:" if kind is dict else ",([")
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        if not parsed.is_sweep_override():
            return None
        values = list(itertools.islice(parsed.sweep_iterator(), MAX_RUNS + 1))
    except HydraException:
        if "," not in text:
            return None
        raise UserError(
            f"Hydra cannot read the sweep {override}. Write key=a,b or key=range(1,4), with lists "
            "in brackets and unusual text in quotes."
        ) from None

    def as_text(value: object) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(as_text, value))}]"
        if isinstance(value, dict):
            return json.dumps({field: as_text(entry) for field, entry in value.items()})
        if isinstance(value, QuotedString):
            return value.text
        return {"None": "null", "True": "true", "False": "false"}.get(repr(value), str(value))

    if not values:
        raise UserError(f"the sweep {override} has no value.")
    return list(dict.fromkeys(map(as_text, values)))


def _quote_numbers(sweep: str, openers: str) -> str:
    """Quote values such as 2019_01 and 1.10, which Hydra would turn into numbers."""
    starts = rf"(?<![^{re.escape(openers)}])(?<!\\.)"  # First, or after an unescaped opener.
    value = rf"{starts}\s*(?P<value>{_NOT_TEXT_TO_HYDRA})\s*(?![^,)\]}}])"
    return re.sub(
        f"{_LEFT_ALONE}|{value}",
        lambda match: f"'{match['value']}'" if match["value"] else match[0],
        sweep,
        flags=re.IGNORECASE,
    )
