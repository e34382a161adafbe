"""Hydra's sweeps: `key=a,b` and `key=range(1,4)` stand for one run with each value."""

import itertools

from pipetrain.errors import UserError

MOST_RUNS = 1000


def sweep_values(override: str) -> list[str] | None:
    """As they would be typed. None for a `key=value` that has one value."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import QuotedString
    from hydra.errors import HydraException

    text = override.partition("=")[2]
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        if not parsed.is_sweep_override():
            return None
        values = list(itertools.islice(parsed.sweep_iterator(), MOST_RUNS + 1))
    except HydraException:
        if "," not in text:
            return None
        raise UserError(
            f"Hydra cannot read the sweep {override}. Write key=a,b or key=range(1,4), with lists "
            "in brackets and unusual text in quotes."
        ) from None

    def typed(value: object) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(typed, value))}]"
        if isinstance(value, QuotedString):
            return value.text
        return {"None": "null", "True": "true", "False": "false"}.get(repr(value), str(value))

    if not values:
        raise UserError(f"the sweep {override} has no value.")
    return list(dict.fromkeys(map(typed, values)))
