"""The names of a stored vocabulary's files, and the manifest that describes them."""

import json
from typing import Any

from pipetrain.errors import UserError

FORMAT_VERSION = 3
"""Format 2 has a sentencepiece model with pieces for bytes. Format 3 has a foreign one, or
dictionaries that are not its pieces. Each vocabulary is written in the lowest that holds it."""
MANIFEST = "pipetrain.json"
MODEL_FILES = {"sentencepiece": "sentencepiece.model", "subword_nmt": "bpe.codes"}
_FIELDS = {"source_lang": str, "target_lang": str, "bpe": str, "moses": bool, "lowercase": bool}


def dictionary_name(lang: str) -> str:
    return f"dict.{lang}.txt"


def parse_manifest(content: str | bytes, name: str) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{name} has data format {version}, and this pipetrain reads up to "
                f"{FORMAT_VERSION}. Upgrade pipetrain."
            )
        typed = all(isinstance(manifest[key], kind) for key, kind in _FIELDS.items())
        typed &= all(isinstance(files, dict) for files in manifest.get("texts", {}).values())
        if typed and manifest["bpe"] in (*MODEL_FILES, "none"):
            return manifest
    except (
        json.JSONDecodeError,
        UnicodeDecodeError,
        RecursionError,
        KeyError,
        TypeError,
        AttributeError,
    ):
        pass
    raise UserError(f"{name} is damaged. Copy it again, or prepare the data again.")
