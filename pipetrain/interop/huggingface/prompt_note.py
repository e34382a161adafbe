"""Noting a decoder-only model's prompt in an export's tokenizer_config.json, and reading it."""

import json
from collections.abc import Mapping
from dataclasses import replace

from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.data.tokenizers.prompts import prompt_fields
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.repository import Repository

_SETTINGS, _NOTE = "tokenizer_config.json", "pipetrain_prompt"
_FIELDS = ("prompt", "source_lang", "target_lang", "names", "directions")


def note_prompt(files: Mapping[str, bytes], tokenizer: DecoderOnlyTokenizer) -> dict[str, bytes]:
    """Return a tokenizer's files with a note of the prompt and languages. It changes no token."""
    note = {field: getattr(tokenizer, field) for field in _FIELDS}
    settings = json.loads(files.get(_SETTINGS, b"{}")) | {_NOTE: note}
    return {**files, _SETTINGS: json.dumps(settings, indent=2, ensure_ascii=False).encode()}


def restore_prompt(tokenizer: DecoderOnlyTokenizer, repository: Repository) -> DecoderOnlyTokenizer:
    """Return the tokenizer with the prompt and the languages that an export has noted, if any."""
    if not (note := (repository.read_json(_SETTINGS) or {}).get(_NOTE)):
        return tokenizer
    try:
        names, directions = (
            tuple((str(one), str(other)) for one, other in note[field])
            for field in ("names", "directions")
        )
        tokenizer = tokenizer.with_languages(str(note["source_lang"]), str(note["target_lang"]))
        if prompt_fields(note["prompt"]).count("source") == 1:
            return replace(tokenizer, prompt=note["prompt"], names=names, directions=directions)
    except (LookupError, TypeError, ValueError, UserError):
        pass
    raise UserError(
        f"{_NOTE} in the {_SETTINGS} of {repository.name} is damaged. Remove it, and give --prompt."
    )
