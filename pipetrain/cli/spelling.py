"""Guessing which flag a mistyped one meant. No suggestion is better than a wrong one."""

import difflib
from collections.abc import Iterable

_OPPOSITES = [{"min", "max"}, {"encoder", "decoder"}, {"source", "target"}, {"fp16", "bf16"}]


def nearest_flag(typed: str, usable: Iterable[str]) -> str | None:
    """Return the usable flag that is closest to the typed one, if any is close."""
    name = typed.lstrip("-").replace("_", "-").lower()
    flags = {
        flag.lstrip("-"): flag for flag in usable if not _are_opposites(name, flag.lstrip("-"))
    }
    longer = [known for known in flags if len(name) > 2 and known.startswith(name)]
    matches = difflib.get_close_matches(name, longer, 1) or difflib.get_close_matches(
        name, flags, 1, cutoff=0.75 if len(name) < 5 else 0.82
    )
    return flags[matches[0]] if matches else None


def _are_opposites(one: str, other: str) -> bool:
    """Return whether two flags differ by `no`, or by a pair of words such as min and max."""
    differing = set(one.split("-")) ^ set(other.split("-"))
    return differing == {"no"} or any(pair <= differing for pair in _OPPOSITES)
