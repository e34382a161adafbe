"""The text of --prompt: its fields, and how a source and two languages fill them."""

import re
import string
from collections.abc import Mapping
from functools import lru_cache

from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema import DataConfig

DEFAULT_PROMPT = "Translate from {source_lang} to {target_lang}:\n{source}"
LANGUAGE_FIELDS = ("source_lang", "target_lang")
_FIELDS = ("source", *LANGUAGE_FIELDS)
_ADVICE = (
    "Its fields are {source}, {source_lang} and {target_lang}. For a brace itself, write {{ or }}."
)


def read_prompt(typed: str) -> str:
    """Check the value of --prompt, and turn `\\n` into a line break and `\\\\` into a backslash."""
    prompt = re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", typed)
    if (count := prompt_fields(prompt).count("source")) != 1:
        raise UserError(
            f"--prompt is {typed!r}, which has {{source}} {count} times; expected it once, where "
            "the text to translate goes, as in 'Translate into {target_lang}: {source}'."
        )
    return prompt


def refuse_prompt(data: DataConfig) -> None:
    """Refuse --prompt, for a model that has an encoder."""
    if data.prompt is not None:
        raise UserError(
            "--prompt is for decoder-only models, but this one is an encoder-decoder. Leave it "
            "out; --source-prefix puts text before each source."
        )


def prompt_fields(prompt: str) -> list[str]:
    """Return the names of a prompt's fields, in order."""
    return [name for _, name in _parse(prompt) if name]


def fill_prompt(prompt: str, names: Mapping[str, str]) -> tuple[str, str]:
    """Return the text before the source and the text after it. `names` fills the other fields."""
    texts = [""]
    for literal, name in _parse(prompt):
        texts[-1] += literal + names.get(name, "")
        if name == "source":
            texts.append("")
    before, after = texts
    return before, after


@lru_cache(maxsize=16)
def _parse(prompt: str) -> list[tuple[str, str]]:
    """Split a prompt into pairs of plain text and the field that follows it, if one does."""
    try:
        parts = list(string.Formatter().parse(prompt))
    except ValueError:
        raise UserError(f"--prompt is {prompt!r}, which has a lone brace. {_ADVICE}") from None
    for _, name, spec, conversion in parts:
        if name is not None and (name not in _FIELDS or spec or conversion):
            field = name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
            raise UserError(
                f"--prompt has the unknown field {{{field}}}.{did_you_mean(name, _FIELDS)} "
                + _ADVICE
            )
    return [(literal, name or "") for literal, name, _, _ in parts]
