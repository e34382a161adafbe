"""Exporting a pretrained model's tokenizer, with its added tokens and its two languages."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from pipetrain.data.tokenizers.added_tokens import language_token
from pipetrain.data.tokenizers.directions import is_other_direction
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.interop.exports.model import as_json

_SETTINGS = "tokenizer_config.json"
_FIXED_LANGUAGES = ("M2M100Tokenizer", "MBart50Tokenizer")
"""The classes that fail to open if their settings name an added language."""
# transformers writes down where it found a tokenizer's files, and never reads that back.
_PATH_SETTING = re.compile(r"_?name_or_path|.*_file|.*_spm|(target_)?vocab|cache_dir")


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a tokenizer's settings without those that hold local paths."""
    return {key: value for key, value in settings.items() if not _PATH_SETTING.fullmatch(key)}


def tokenizer_files(tokenizer: PretrainedTokenizer) -> dict[str, bytes]:
    """Return the tokenizer's files, in a form that opens without the model's config beside them."""
    library, files = tokenizer.library, dict(tokenizer.files)
    if tokenizer.added_tokens:
        with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
            library.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    files = {n: c for n, c in files.items() if n not in ("config.json", "generation_config.json")}
    kind, added = type(library).__name__, tokenizer.added_languages
    settings = json.loads(files.get(_SETTINGS, "{}")) | {"tokenizer_class": kind}
    if library.split_special_tokens:  # M2M-100's added pieces depend on it.
        settings["split_special_tokens"] = True
    if is_other_direction(tokenizer) and all(tokenizer.direction):
        languages = (tokenizer.named_codes.get(lang, lang) for lang in tokenizer.direction)
        settings |= zip(("source_lang", "target_lang"), languages, strict=True)
    if added:
        known = [*library.extra_special_tokens, *(language_token(library, code) for code in added)]
        settings["extra_special_tokens"] = list(dict.fromkeys(map(str, known)))
    for key, code in zip(("src_lang", "tgt_lang"), tokenizer.language_codes, strict=False):
        if code not in added or kind not in _FIXED_LANGUAGES:
            settings[key] = code
    return files | {_SETTINGS: as_json(settings)}
