"""Rewrites the files of a tokenizer of `transformers`, and its model's configs, for fewer ids."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeVar

from pipetrain.data.tokenizers.hf_files import (
    SETTINGS,
    json_bytes,
    resized_config,
    with_tokenizer_json,
)
from pipetrain.data.tokenizers.pieces import restrict_pieces
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.pretrained import ModelTokens

Files = tuple[tuple[str, bytes], ...]
Tokens = TypeVar("Tokens", bound="ModelTokens")

_CONFIGS = ("config.json", "generation_config.json")
_ID_FIELDS = ("_token_id", "_token_index", "bad_words_ids", "suppress_tokens")
"""The endings of the configs' fields that hold ids."""


class Renumbering:
    """Numbers the kept ids from 0, in their old order."""

    def __init__(
        self, source: Collection[int], target: Collection[int], model: "ModelTokens"
    ) -> None:
        """The target's ids may differ from the source's only if it has a vocabulary of its own."""
        self._new, self._new_target = (
            {old: new for new, old in enumerate(sorted(kept))} for kept in (source, target)
        )
        self._old_rows = model.source_rows
        # A tokenizer may have tokens beyond the model's rows. They stay beyond them.
        self._source_rows = sum(old < model.source_rows for old in source)
        self._target_rows = sum(old < model.target_rows for old in target)

    def rewrite_model(self, model: Tokens) -> Tokens:
        """Return the model's sizes and special tokens in the new numbering."""
        fields = {"source_rows": self._source_rows, "target_rows": self._target_rows}
        for name, ids in asdict(model).items():
            if name not in fields and ids is not None:
                fields[name] = _map_ids(ids, self._required_id)
        return replace(model, **fields)

    def rewrite_files(self, files: Files, library: Any) -> Files:
        """Return the files in the new numbering. `library` is the tokenizer that they hold."""
        contents = dict(files)
        for name in contents.keys() & _CONFIGS:
            contents[name] = json_bytes(_map_config(json.loads(contents[name]), self._config_id))
        rows = self._source_rows, self._target_rows
        contents["config.json"] = resized_config(contents["config.json"], *rows)
        if backend := getattr(library, "backend_tokenizer", None):
            state = self._rewrite_state(json.loads(backend.to_str()))
            return tuple(with_tokenizer_json(contents, library, state).items())
        contents |= self._rewrite_added_tokens(contents, library)
        return tuple((contents | self._rewrite_sentencepiece_files(contents, library)).items())

    def _required_id(self, old: int) -> int:
        if old not in self._new:
            raise UserError(
                f"--trim-vocabulary cannot renumber the special id {old} of the model's config, "
                "since its tokeniser has no such token. Correct the config in a copy of the model."
            )
        return self._new[old]

    def _config_id(self, old: int) -> int | None:
        """Return a config's id, or None for a dropped row. An id outside the rows stays outside."""
        return self._new.get(old, None if 0 <= old < self._old_rows else old)

    def _rewrite_added_tokens(self, files: Mapping[str, bytes], library: Any) -> dict[str, bytes]:
        """Return the files in which Marian and M2M-100 list their added tokens."""
        settings, ids = json.loads(files.get(SETTINGS, "{}")), library.get_added_vocab()
        if added := settings.get("added_tokens_decoder"):
            settings["added_tokens_decoder"] = {
                self._new[ids.get(token["content"], int(old))]: token
                for old, token in added.items()
            }
        changed = {SETTINGS: json_bytes(settings)}
        if added := files.get("added_tokens.json"):
            changed["added_tokens.json"] = json_bytes(_kept_vocab(json.loads(added), self._new))
        return changed

    def _rewrite_sentencepiece_files(
        self, files: Mapping[str, bytes], library: Any
    ) -> dict[str, bytes]:
        """Return Marian's or M2M-100's vocabularies, and models that write only their pieces."""
        source = target = _kept_vocab(json.loads(files["vocab.json"]), self._new)
        changed = {"vocab.json": json_bytes(source)}
        if getattr(library, "separate_vocabs", False):
            target = _kept_vocab(library.target_encoder, self._new_target)
            changed["target_vocab.json"] = json_bytes(target)
        vocabs = {"sentencepiece.bpe.model": source, "source.spm": source, "target.spm": target}
        for name in files.keys() & vocabs.keys():
            changed[name] = restrict_pieces(files[name], vocabs[name])
        return changed

    def _rewrite_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return tokenizer.json, with only the merges whose parts and result are kept."""
        model = state["model"]
        if model["type"] == "BPE":
            vocab = model["vocab"] = _kept_vocab(model["vocab"], self._new)
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if left in vocab and right in vocab and left + right in vocab
            ]
        else:
            model["vocab"] = [piece for old, piece in enumerate(model["vocab"]) if old in self._new]
            model["unk_id"] = self._new.get(model["unk_id"])
        for token in state["added_tokens"]:
            token["id"] = self._new[token["id"]]
        self._renumber_post_processor(state["post_processor"] or {})
        return state

    def _renumber_post_processor(self, step: dict[str, Any]) -> None:
        """Change the ids that a post-processor puts around a text."""
        for inner in step.get("processors", ()):
            self._renumber_post_processor(inner)
        for token in step.get("special_tokens", {}).values():
            token["ids"] = _map_ids(token["ids"], self._config_id)
        for name in step.keys() & {"cls", "sep"}:
            step[name][1] = self._config_id(step[name][1])


def ids_in_configs(files: Files) -> set[int]:
    """Return the ids that the model's config and its generation config name."""
    ids = set[int]()
    for name, content in files:
        if name in _CONFIGS:
            _map_config(json.loads(content), ids.add)
    return ids


def _kept_vocab(vocab: Mapping[str, int], new_ids: Mapping[int, int]) -> dict[str, int]:
    return {token: new_ids[old] for token, old in vocab.items() if old in new_ids}


def _map_config(config: dict[str, Any], change: Callable[[int], int | None]) -> dict[str, Any]:
    """Return the config with `change` applied to every id, also in the configs that it holds."""
    changed = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            changed[key] = _map_config(value, change)
        elif key.endswith(_ID_FIELDS):
            changed[key] = _map_ids(value, change)
    return changed


def _map_ids(ids: Any, change: Callable[[int], int | None]) -> Any:
    """Apply `change` to one id or to nested lists of them. A list loses those that become None."""
    if isinstance(ids, list | tuple):
        changed = (_map_ids(each, change) for each in ids)
        return type(ids)(each for each in changed if each not in (None, []))
    return change(ids) if isinstance(ids, int) else ids
