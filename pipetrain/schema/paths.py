"""Stand-ins for absolute paths, so that a checkpoint can be passed on without them."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

_STAND_IN = re.compile(r"<hidden path [0-9a-f]{16}>")
# At the start of a value, after a colon between folders, or in quotes.
_ABSOLUTE = re.compile(r"(?:^|[:'\"])/(?!/)")


def hide_path(text: str) -> str:
    """Return the stand-in for text that has an absolute path, and other text as it is."""
    return _stand_in(text) if _ABSOLUTE.search(text) else text


def hide_command(command: str | None) -> str | None:
    """Return the stand-in for a command, which may hold a secret. A stand-in stays as it is."""
    return command if command is None or is_hidden(command) else _stand_in(command)


def _stand_in(text: str) -> str:
    return f"<hidden path {hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}>"


def is_hidden(value: Any) -> bool:
    """Return whether a setting, or an entry of it, is a stand-in."""
    return bool(_STAND_IN.search(str(value)))


def map_text(function: Callable[[str], str], value: Any) -> Any:
    """Apply `function` to each string in nested lists and dictionaries."""
    if isinstance(value, dict):
        return {key: map_text(function, entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_text(function, entry) for entry in value]
    return function(value) if isinstance(value, str) else value
