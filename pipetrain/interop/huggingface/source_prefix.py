"""Building the source prefix into an exported tokenizer, and taking it out again.

tokenizer_config.json notes the prefix and what was changed for it. pipetrain undoes that when it
reads the export, since it adds the prefix itself, and to sources only.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipetrain.data.tokenizers.hf_library import open_tokenizer_files
from pipetrain.interop.huggingface.repository import Overlay, Repository

_SETTINGS, _STATE, _NOTE = "tokenizer_config.json", "tokenizer.json", "pipetrain_source_prefix"
_PROBES = ("A dog runs.", "ein Hund", "12, a-b", "¿Да 犬?")
_Json = dict[str, Any]


class SourcePrefix(NamedTuple):
    """Holds the prefix that an export uses by default, and those of all its directions."""

    text: str
    tasks: dict[str, str]
    """The prefix of each of the model's directions, by its name in task_specific_params."""


def note_prefix(files: Mapping[str, bytes], prefix: SourcePrefix) -> dict[str, bytes]:
    """Return a tokenizer's files with a note of the prefix, which changes no token."""
    settings = json.loads(files[_SETTINGS]) | {_NOTE: prefix._asdict()}
    return {**files, _SETTINGS: _as_json(settings)}


def build_in_prefix(
    files: Mapping[str, bytes], prefix: SourcePrefix, others: Sequence[str], added: Sequence[str]
) -> dict[str, bytes] | None:
    """Return the files of a tokenizer that adds the prefix, or None if this kind cannot.

    A text that starts with the prefix, or with one of the model's `others`, gets no second one.
    Each way to do that is tried out, also on texts with the `added` tokens.
    """
    plain = open_tokenizer_files(files)
    # The general class, which alone keeps a changed pipeline, knows no language tokens.
    if not hasattr(plain, "backend_tokenizer") or hasattr(plain, "src_lang"):
        return None
    lines = [*_PROBES, *(f"a {token} b{token}" for token in added)]
    intended = {line: prefix.text + line for line in lines}
    intended |= {start + lines[0]: start + lines[0] for start in [prefix.text, *others]}
    expected = plain(list(intended.values()))["input_ids"]

    state, settings = json.loads(plain.backend_tokenizer.to_str()), json.loads(files[_SETTINGS])
    general = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": plain.model_input_names,
        **{name: str(token) for name, token in plain.special_tokens_map.items()},
    }
    for steps, post_processor in _prefix_strategies(plain, state, prefix.text, others):
        undo = {"steps": len(steps), "post_processor": state["post_processor"]}
        note = {**prefix._asdict(), **undo, "tokenizer_class": settings["tokenizer_class"]}
        normalizer = {"type": "Sequence", "normalizers": [*steps, *_normalizers(state)]}
        changed = state | {"normalizer": normalizer, "post_processor": post_processor}
        candidate = {
            **files,
            _STATE: _as_json(changed),
            _SETTINGS: _as_json(settings | general | {_NOTE: note}),
        }
        theirs = open_tokenizer_files(candidate)
        same_text = theirs.batch_decode(expected) == plain.batch_decode(expected)
        if same_text and theirs(list(intended))["input_ids"] == expected:
            return candidate
    return None


def remove_prefix(repository: Repository) -> tuple[Repository, SourcePrefix | None]:
    """Return an export's files with the plain tokenizer, and its prefix. Others stay the same."""
    settings = repository.read_json(_SETTINGS) or {}
    if not (note := settings.pop(_NOTE, None)):
        return repository, None
    prefix, files = SourcePrefix(note["text"], note["tasks"]), {}
    if "steps" in note and (state := repository.read_json(_STATE)):
        steps = _normalizers(state)[note["steps"] :]
        if len(steps) > 1:
            state["normalizer"] = {"type": "Sequence", "normalizers": steps}
        else:
            state["normalizer"] = steps[0] if steps else None
        files[_STATE] = _as_json(state | {"post_processor": note["post_processor"]})
        settings["tokenizer_class"] = note["tokenizer_class"]
    files[_SETTINGS] = _as_json(settings)
    if prefix.tasks and (config := repository.read_json("config.json")):
        # The config of an adapter's base does not have these tasks yet.
        files["config.json"] = _as_json(with_tasks(config, prefix.tasks))
    return Overlay(repository, files), prefix


def with_tasks(config: _Json, tasks: Mapping[str, str]) -> _Json:
    """Return a model's config with these prefixes where T5's config has its own."""
    # A task's old search is left out, since it would override generation_config.json.
    entries = {task: {"prefix": prefix} for task, prefix in tasks.items()}
    entries = (config.get("task_specific_params") or {}) | entries
    return config | {"task_specific_params": entries} if entries else config


def _prefix_strategies(
    plain: Any, state: _Json, prefix: str, others: Sequence[str]
) -> Iterator[tuple[list[_Json], _Json]]:
    """Yield the first steps of a normalizer, each time with a post-processor to go with them.

    Adding the prefix as text is exact, but the library normalises each stretch between its added
    tokens alone, and so repeats the prefix. Adding ids cannot make way for another prefix.
    """
    starts = "|".join(map(re.escape, [prefix, *others]))
    as_text = [
        {"type": "Prepend", "prepend": prefix},
        _strip_at_start(f"{re.escape(prefix)}(?={starts})"),
    ]
    if others:
        yield as_text, state["post_processor"]
    if template := _template_with_prefix(plain, state["post_processor"], prefix):
        yield [_strip_at_start(re.escape(prefix))], template
    if not others:
        yield as_text, state["post_processor"]


def _template_with_prefix(plain: Any, post_processor: _Json | None, prefix: str) -> _Json | None:
    """Return the post-processor with the prefix's ids before the text, if it is a template."""
    if not post_processor or post_processor["type"] != "TemplateProcessing":
        return None
    ids = plain(prefix.rstrip(), add_special_tokens=False)["input_ids"]
    entry = {"id": _NOTE, "ids": ids, "tokens": plain.convert_ids_to_tokens(ids)}
    single = list(post_processor["single"])
    text = next(index for index, part in enumerate(single) if "Sequence" in part)
    single.insert(text, {"SpecialToken": {"id": _NOTE, "type_id": 0}})
    tokens = post_processor["special_tokens"] | {_NOTE: entry}
    return post_processor | {"single": single, "special_tokens": tokens}


def _strip_at_start(pattern: str) -> _Json:
    """Return a normalizer that removes the pattern from the start of a text."""
    return {"type": "Replace", "pattern": {"Regex": rf"\A{pattern}"}, "content": ""}


def _normalizers(state: _Json) -> list[_Json]:
    """Return the steps of a tokenizer.json's normalizer as a list."""
    normalizer = state.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _as_json(content: _Json) -> bytes:
    return json.dumps(content, indent=2).encode()
