"""Rewrites a Hugging Face model's files for a vocabulary that has grown or shrunk."""

import json
from collections.abc import Mapping
from typing import Any

SETTINGS = "tokenizer_config.json"
_SUPERSEDED = ("vocab.json", "merges.txt", "added_tokens.json", ".model")
"""The endings of the files that tokenizer.json stands in for."""


def with_tokenizer_json(
    files: Mapping[str, bytes], library: Any, state: Mapping[str, Any]
) -> dict[str, bytes]:
    """Return the files of the fast tokenizer `library`, with `state` as their only vocabulary."""
    kept = {name: content for name, content in files.items() if not name.endswith(_SUPERSEDED)}
    # Some special tokens may have come from a file that is now left out.
    settings: dict[str, Any] = {k: str(token) for k, token in library.special_tokens_map.items()}
    settings |= json.loads(files.get(SETTINGS, "{}"))
    if "added_tokens_decoder" in settings:  # It outranks tokenizer.json's list.
        added = map(dict, state["added_tokens"])
        settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    state = {**state, "padding": None, "truncation": None}
    return kept | {"tokenizer.json": json_bytes(state, indent=None), SETTINGS: json_bytes(settings)}


def resized_config(content: bytes, source_rows: int, target_rows: int) -> bytes:
    """Return config.json for embeddings of so many rows."""
    config = json.loads(content)
    if config.get("text_config"):
        config["text_config"]["vocab_size"] = source_rows
    if "decoder_vocab_size" in config:
        config["decoder_vocab_size"] = target_rows
    if "vocab_size" in config or not config.get("text_config"):
        config["vocab_size"] = source_rows
    return json_bytes(config)


def json_bytes(content: Mapping[str, Any], indent: int | None = 2) -> bytes:
    return json.dumps(content, indent=indent, ensure_ascii=False).encode()
