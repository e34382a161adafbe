"""Putting a card together, and writing it without the loss of a user's own."""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from pipetrain import __version__
from pipetrain.interop.exports.card.facts import ExportFacts
from pipetrain.interop.exports.card.languages import describe_direction, iso_code
from pipetrain.interop.exports.card.markdown import section
from pipetrain.interop.exports.card.origin import origin_fields, origin_section
from pipetrain.interop.exports.card.scores import scores_section
from pipetrain.interop.exports.card.settings import settings_section
from pipetrain.interop.exports.card.usage import usage_section
from pipetrain.interop.exports.fairseq import MODEL_FILE
from pipetrain.interop.exports.preprocessing import EXAMPLE
from pipetrain.schema.training_text import TextFacts

# Each format's `library_name` on the hub, and its tool's own spelling.
_LIBRARIES = {
    "huggingface": ("transformers", "transformers"),
    "ctranslate2": ("ctranslate2", "CTranslate2"),
    "fairseq": ("fairseq", "fairseq"),
    "peft": ("peft", "PEFT"),
}
_CHECKSUM = b"\n<!-- checksum "


def write_card(
    facts: ExportFacts, path: Path, checkpoint_file: str = MODEL_FILE, example: str = EXAMPLE
) -> None:
    """Write the card. `checkpoint_file` and `example` name the files of an export for fairseq."""
    front_matter = yaml.safe_dump(_front_matter(facts), sort_keys=False)
    sections = [
        f"---\n{front_matter}---",
        _introduction(facts),
        usage_section(facts, checkpoint_file, example),
        origin_section(facts),
        scores_section(facts),
        settings_section(facts),
    ]
    path.write_bytes(_with_checksum(("\n\n".join(sections) + "\n").encode(errors="replace")))


def is_unchanged_card(path: Path) -> bool:
    """Return whether `write_card` made this file, and nobody has edited it since."""
    content = path.read_bytes()
    return content == _with_checksum(content.rpartition(_CHECKSUM)[0])


def _with_checksum(content: bytes) -> bytes:
    return content + _CHECKSUM + f"{hashlib.sha256(content).hexdigest()[:16]} -->\n".encode()


def _front_matter(facts: ExportFacts) -> dict[str, Any]:
    tokenizer, task = facts.model.tokenizer, _task(facts)
    codes = map(iso_code, (tokenizer.source_lang, tokenizer.target_lang))
    tags = [task, "pipetrain"]
    if facts.format == "peft":
        tags.append("lora")
    fields = {
        "language": list(dict.fromkeys(filter(None, codes))),
        "library_name": _LIBRARIES[facts.format][0],
        "pipeline_tag": task if facts.model.family.has_encoder else "text-generation",
        "tags": tags,
        **origin_fields(facts.lineage),
    }
    return {key: value for key, value in fields.items() if value}


def _task(facts: ExportFacts) -> str:
    text = TextFacts.parse(facts.checkpoint.config.generation.training_text)
    return "summarization" if text and text.kind == "summaries" else "translation"


def _introduction(facts: ExportFacts) -> str:
    tokenizer, title = facts.model.tokenizer, f"# {_task(facts).capitalize()} model"
    has_languages = tokenizer.source_lang and tokenizer.target_lang
    if has_languages:
        title += f": {describe_direction(tokenizer.source_lang, tokenizer.target_lang)}"
    text = f"pipetrain {__version__} exported this model for {_LIBRARIES[facts.format][1]}."
    return section(title, text if has_languages else f"{text} Its languages are not recorded.")
