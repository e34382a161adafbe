"""The names of a stored vocabulary's files, and the manifest that describes them."""

import json
from typing import Any

from pipetrain.errors import UserError

FORMAT_VERSION = 3
"""Format 2 added sentencepiece models with pieces for bytes. Format 3 added foreign ones, and
dictionaries that are not the model's pieces."""
MANIFEST = "pipetrain.json"
MODEL_FILES = {"sentencepiece": "sentencepiece.model", "subword_nmt": "bpe.codes"}
_FIELDS = {"source_lang": str, "target_lang": str, "bpe": str, "moses": bool, "lowercase": bool}
# Earlier releases left a key out where it had this value.
_DEFAULTS: dict[str, Any] = {
    "source_prefix": "",
    "whole_words": (),
    "directions": (),
    "spelled": "",
    "other_dictionaries": False,
    # Only a prepared folder has the following.
    "fingerprint": None,
    "cleaning": None,
    "texts": {},
    "vocab_size": None,
}


def dictionary_name(lang: str) -> str:
    return f"dict.{lang}.txt"


def parse_manifest(content: str | bytes, name: str) -> dict[str, Any]:
    """Check a manifest of any format, and return it in today's, with every key."""
    try:
        manifest = json.loads(content)
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{name} has data format {version}, and this pipetrain reads up to "
                f"{FORMAT_VERSION}. Upgrade pipetrain."
            )
        manifest = _DEFAULTS | manifest | {"format_version": FORMAT_VERSION}
        typed = all(isinstance(manifest[key], kind) for key, kind in _FIELDS.items())
        typed &= all(isinstance(files, dict) for files in manifest["texts"].values())
        if typed and manifest["bpe"] in (*MODEL_FILES, "none"):
            return manifest
    except UserError:
        raise
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(f"{name} is damaged. Copy it again, or prepare the data again.")
