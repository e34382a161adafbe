"""A card's example, which runs the export's own example.py, or else fairseq's command."""

import shlex

from pipetrain.interop.exports import fairseq
from pipetrain.interop.exports.card.facts import ExportFacts
from pipetrain.interop.exports.card.markdown import code_block, section
from pipetrain.interop.exports.card.settings import SEARCH_KEYS
from pipetrain.interop.exports.model import ExportModel
from pipetrain.interop.exports.preprocessing import EXAMPLE, needs_example, runs_moses

_TITLE = "## How to use it"
_PYTHON = f"""from {EXAMPLE} import load_translator

translate = load_translator()
with open("source.txt", encoding="utf-8") as lines:
    for line in lines:
        print(translate(line))"""


def usage_section(facts: ExportFacts, checkpoint_file: str, example: str) -> str:
    """`checkpoint_file` and `example` are the names of the files of an export for fairseq."""
    opening = "Put one sentence on each line of `source.txt`. Then, in the folder of this card:"
    if facts.format == "fairseq":
        command = _fairseq_command(facts.model, checkpoint_file, example)
        needs = f"It needs {', '.join(_packages(facts))}."
        return section(_TITLE, opening, code_block("sh", command), needs)
    commands = f"pip install {' '.join(_packages(facts))}\npython {EXAMPLE}.py < source.txt"
    return section(
        _TITLE,
        opening,
        code_block("sh", commands),
        "Or from Python:",
        code_block("python", _PYTHON),
        f"`{EXAMPLE}.py` needs no pipetrain. It takes every step that the model expects around "
        "its tokeniser, and is the place to copy them from.",
    )


def _packages(facts: ExportFacts) -> list[str]:
    """List the packages that the example imports."""
    tokenizer = facts.model.tokenizer
    packages = {
        "huggingface": ["torch", "transformers", "sentencepiece"],
        "peft": ["torch", "transformers", "sentencepiece", "peft"],
        "ctranslate2": ["ctranslate2"],
        "fairseq": ["fairseq 0.12.2"],
    }[facts.format]
    if facts.format in ("ctranslate2", "fairseq"):
        packages += {
            "pretrained": ["transformers", "sentencepiece"],
            "sentencepiece": ["sentencepiece"],
            "subword_nmt": ["subword-nmt"],
        }.get(tokenizer.subword_method, [])
    if not facts.model.family.has_encoder:
        packages.append("jinja2")
    if tokenizer.uses_moses:
        packages.append("sacremoses")
    return packages


def _fairseq_command(model: ExportModel, checkpoint_file: str, example: str) -> str:
    """Return a pipeline that prints just the translations. fairseq takes its search from flags."""
    flags = {"path": checkpoint_file}
    flags |= {
        "source_lang": model.tokenizer.source_lang,
        "target_lang": model.tokenizer.target_lang,
    }
    flags |= fairseq.subword_settings(model.tokenizer.subword_method)
    if model.tokenizer.uses_moses and not runs_moses(model, "fairseq"):
        flags["tokenizer"] = "moses"
    if model.config.generation.remove_bpe:
        flags["post_process"] = model.config.generation.remove_bpe
    # fairseq has no penalty on repeats.
    keys = [key for key in SEARCH_KEYS if key.field != "repetition_penalty"]
    search = {key.field: str(key.get(model.config)) for key in keys}
    lines = [
        " ".join(shlex.quote(f"--{name.replace('_', '-')}={value}") for name, value in part.items())
        for part in (flags, search)
    ]
    start = "cat source.txt"
    if needs_example(model, "fairseq"):
        start = f"python {shlex.quote(f'./{example}.py')} < source.txt"
    return " \\\n    ".join([f"{start} | fairseq-interactive .", *lines, "| grep ^D- | cut -f3"])
