"""Values as people type them. The key's type decides what text means, so `no` can be Norwegian."""

import contextlib
import os
import re
from typing import Any

import yaml

from pipetrain.schema import Key, Tag

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "off", "0"], False)


def parse_value(key: Key, value: Any, label: str | None = None) -> Any:
    """Return the checked value of text, or of what YAML has read. `label` names it in errors."""
    if isinstance(value, str):
        value = key.synonyms.get(value, value)
        if key.has(Tag.PATH):
            value = os.path.expanduser(value)  # noqa: PTH111 (Path would rewrite the rest too)
        free_text = key.kind is str and not key.choices and not key.is_list
        if free_text or value in key.choices:
            return key.check(value, label)
        if key.name == "data.add_tokens" and value.lower() == "none":
            return ["none"]  # Unlike null, it keeps out the characters that are added by default.
        if key.default is None and value.lower() in ("null", "none"):
            return "none" if "none" in key.choices else None
        if key.kind is dict:
            with contextlib.suppress(yaml.YAMLError, RecursionError):
                value = yaml.load(value, yaml.BaseLoader)  # Every scalar stays text.
        elif key.is_file_list and os.path.exists(value):  # noqa: PTH110 (Path may raise)
            value = [value]
        elif key.is_list or (key.name == "optimization.lr" and value.startswith("[")):
            value = _split_list(key, value, label)
    if key.is_list and value is not None:
        entries = value if isinstance(value, list) else [value]
        return key.check([_convert_scalar(key, entry) for entry in entries], label)
    if key.name == "optimization.lr" and isinstance(value, list) and len(value) == 1:
        value = value[0]  # fairseq's configs hold the rate in a list.
    if key.kind is str and isinstance(value, bool | int | float):
        key.refuse(value, label, " Put the text in quotes.")
    return key.check(_convert_scalar(key, value), label)


def unquote(text: str) -> str:
    """Remove one pair of matching quotes around the text."""
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _split_list(key: Key, text: str, label: str | None) -> list[str]:
    """Return the entries of a list typed as `a,b`, `a b`, `[a, b]` or `(a, b)`."""
    inner = unquote(text.strip())
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1]
    elif inner.startswith(("[", "(")):
        key.refuse(text, label, " Close the bracket, and put a list with spaces in quotes.")
    inner = inner.strip().removesuffix(",")
    separator = r"\s*,\s*" if key.is_file_list else r"\s*,\s*|\s+"
    return [unquote(entry) for entry in re.split(separator, inner)] if inner else []


def _convert_scalar(key: Key, value: Any) -> Any:
    """Convert the value to the key's type, or leave it unchanged for `Key.check` to refuse."""
    if key.kind is str:
        return str(value) if type(value) is int else value  # Devices may be bare numbers.
    if isinstance(value, str):
        if key.kind is bool:
            return _BOOLEANS.get(value.strip().lower(), value)
        with contextlib.suppress(ValueError):
            return int(value)
        with contextlib.suppress(ValueError):
            value = float(value)
    if key.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e5
    return value
