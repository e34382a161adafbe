"""The keys that hold paths, and stand-ins for absolute paths in what may be passed on."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

PATHS = {
    "common.log_file",
    "common.tensorboard_logdir",
    "data.path",
    "data.archive",
    "data.bpe_codes",
    "data.sentencepiece_model",
    "model.factory",
    "checkpoint.save_dir",
    "checkpoint.restore_file",
    "checkpoint.finetune_from_model",
}

_STAND_IN = re.compile(r"<hidden path [0-9a-f]{16}>")
# At the start of a value, after a colon between folders, or in quotes.
_ABSOLUTE = re.compile(r"(?:^|[:'\"])/(?!/)")


def hidden(text: str) -> str:
    """Return the stand-in for text that has an absolute path, and other text as it is."""
    if not _ABSOLUTE.search(text):
        return text
    return f"<hidden path {hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}>"


def is_hidden(value: Any) -> bool:
    """Whether a setting, or an entry of it, is a stand-in."""
    return bool(_STAND_IN.search(str(value)))


def map_text(function: Callable[[str], str], value: Any) -> Any:
    """Apply `function` to each string in nested lists and dictionaries."""
    if isinstance(value, dict):
        return {key: map_text(function, entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_text(function, entry) for entry in value]
    return function(value) if isinstance(value, str) else value
