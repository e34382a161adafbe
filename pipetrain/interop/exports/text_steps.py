"""What pipetrain does to text around a model: the prefix, Moses and lower case.

An exported tokenizer takes those steps that it can. The example in each export takes them all.
"""

import json
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.tokenizers.manifest import MODEL_FILES
from pipetrain.data.tokenizers.pieces import parse_model
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.interop.exports.model import Model, as_json, write_files
from pipetrain.interop.huggingface.prefixing import Prefix, noting, prefixing

EXAMPLE = "example"

# transformers writes down where it found a tokenizer's files, and never reads that back.
_PATH_SETTING = re.compile(r"_?name_or_path|.*_file|.*_spm|(target_)?vocab|cache_dir")


def finished_tokenizer(model: Model, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files of a tokenizer of transformers with the source prefix, and with no path."""
    tokenizer, settings = model.tokenizer, json.loads(files["tokenizer_config.json"])
    kept = {key: value for key, value in settings.items() if not _PATH_SETTING.fullmatch(key)}
    files = {**files, "tokenizer_config.json": as_json(kept)}
    prefix = Prefix(tokenizer.source_prefix, exported_tasks(model))
    if not prefix.text:
        return noting(files, prefix) if prefix.tasks else files
    if isinstance(tokenizer, PretrainedTokenizer):
        applied = prefixing(
            files, prefix, _other_prefixes(model, tokenizer), tokenizer.added_tokens
        )
    elif tokenizer.tag or not tokenizer.segmenter.moses:
        tags = {tokenizer.with_languages(*pair).source_prefix for pair in tokenizer.directions}
        applied = prefixing(files, prefix, sorted(tags - {prefix.text}), ())
    else:  # Moses comes after the prefix, and before the tokenizer.
        applied = None
    return applied or noting(files, prefix)


def exported_tasks(model: Model) -> dict[str, str]:
    """Return the prefixes of the model's direction and of those that it was fine-tuned in."""
    tokenizer, prefixes, has_tasks = model.tokenizer, dict[Direction, str](), False
    if isinstance(tokenizer, PretrainedTokenizer):
        prefixes = {(s, t): prefix for s, t, prefix in tokenizer.learned if prefix is not None}
        has_tasks = bool(tokenizer.prefixes.tasks) and tokenizer.needed_prefix is not None
    direction = tokenizer.source_lang, tokenizer.target_lang
    if all(direction) and (tokenizer.source_prefix or has_tasks):
        prefixes[direction] = tokenizer.source_prefix
    return {f"translation_{s}_to_{t}": prefix for (s, t), prefix in prefixes.items()}


def subword_files(tokenizer: SubwordTokenizer) -> dict[str, bytes]:
    """Return our own tokenizer's files. sentencepiece notes the paths of its training text."""
    files, name = tokenizer.to_files(), MODEL_FILES["sentencepiece"]
    if name in files:
        model = parse_model(files[name])
        for spec, field in [
            (model.trainer_spec, "input"),
            (model.trainer_spec, "model_prefix"),
            (model.normalizer_spec, "normalization_rule_tsv"),
            (model.denormalizer_spec, "normalization_rule_tsv"),
        ]:
            if getattr(spec, field):
                spec.ClearField(field)
                files[name] = model.SerializeToString()
    return files


def write_example(model: Model, kind: str, folder: Path, name: str = EXAMPLE) -> None:
    """Write NAME.py, which is the same for all models, and its settings as NAME.json."""
    tokenizer = model.tokenizer
    settings = {
        **{"format": kind, "subwords": "pretrained", "first_source_id": None},
        **{"source_lang": tokenizer.source_lang, "target_lang": tokenizer.target_lang},
        **{"prefix": tokenizer.source_prefix, "tag": "", "moses": False, "lowercase": False},
    }
    if isinstance(tokenizer, SubwordTokenizer):
        segmenter = tokenizer.segmenter
        settings |= {
            "subwords": segmenter.bpe,
            "whole_words": segmenter.whole_words,
            # fairseq runs Moses itself, but would split a tag. transformers knows lower case.
            "moses": segmenter.moses and (kind != "fairseq" or bool(tokenizer.tag)),
            "lowercase": segmenter.lowercase and kind in ("ctranslate2", "fairseq"),
        }
        if tokenizer.tag:
            settings |= {"prefix": "", "tag": tokenizer.source_prefix}
    elif tokenizer.added_languages and tokenizer.vocabulary.source.before:
        settings["first_source_id"] = tokenizer.vocabulary.source.before[0]
    script = resources.files(__package__).joinpath("example.py").read_bytes()
    write_files(folder, {f"{name}.py": script, f"{name}.json": as_json(settings)})


def needs_example(model: Model, kind: str) -> bool:
    """Return whether fairseq's own commands leave a step out. Other formats always have one."""
    tokenizer = model.tokenizer
    lowercase = isinstance(tokenizer, SubwordTokenizer) and tokenizer.segmenter.lowercase
    return kind != "fairseq" or lowercase or bool(tokenizer.source_prefix)


def _other_prefixes(model: Model, tokenizer: PretrainedTokenizer) -> list[str]:
    """Return those that choose another language or task. Fine-tuning on one task leaves none."""
    known = tokenizer.prefixes
    prefixes = {f"{tag} " for tag in known.tags.values()}
    if tokenizer.serves_several or not model.config.checkpoint.finetune_from_model:
        prefixes |= {*known.tasks.values(), *known.other_tasks}
    return sorted(prefixes - {tokenizer.source_prefix, ""})
