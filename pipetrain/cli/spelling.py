"""Which flag a mistyped one may have meant. No suggestion is better than a wrong one."""

import difflib
from collections.abc import Iterable

_OPPOSITES = [{"min", "max"}, {"encoder", "decoder"}, {"source", "target"}, {"fp16", "bf16"}]


def nearest_flag(typed: str, usable: Iterable[str]) -> str | None:
    name = typed.lstrip("-").replace("_", "-").lower()
    flags = {flag.lstrip("-"): flag for flag in usable if not _opposed(name, flag.lstrip("-"))}
    longer = [known for known in flags if len(name) > 2 and known.startswith(name)]
    found = difflib.get_close_matches(name, longer, 1) or difflib.get_close_matches(
        name, flags, 1, cutoff=0.75 if len(name) < 5 else 0.82
    )
    return flags[found[0]] if found else None


def _opposed(one: str, other: str) -> bool:
    differing = set(one.split("-")) ^ set(other.split("-"))
    return differing == {"no"} or any(pair <= differing for pair in _OPPOSITES)
