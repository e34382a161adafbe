"""Exporting the steps that pipetrain takes around a model: the prefix, Moses and lower case.

An exported tokenizer takes those steps that it can. The example in each export takes them all.
"""

import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.data.tokenizers.manifest import MODEL_FILES
from pipetrain.data.tokenizers.pieces import parse_model
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.interop.exports import decoder_only
from pipetrain.interop.exports.model import ExportModel, as_json, write_files
from pipetrain.interop.exports.pretrained_tokenizer import without_paths
from pipetrain.interop.huggingface.source_prefix import SourcePrefix, build_in_prefix, note_prefix

EXAMPLE = "example"


def finalize_tokenizer_files(model: ExportModel, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Add the source prefix to the files of a tokenizer of transformers, and drop local paths."""
    tokenizer, settings = model.tokenizer, json.loads(files["tokenizer_config.json"])
    assert not isinstance(tokenizer, DecoderOnlyTokenizer)
    files = {**files, "tokenizer_config.json": as_json(without_paths(settings))}
    prefix = SourcePrefix(tokenizer.source_prefix, exported_tasks(model))
    if not prefix.text:
        return note_prefix(files, prefix) if prefix.tasks else files
    if tokenizer.uses_moses and tokenizer.untagged_prefix:
        return note_prefix(files, prefix)  # Moses comes after the prefix, and before the tokenizer.
    is_fine_tuned = bool(model.config.checkpoint.finetune_from_model)
    others = sorted(tokenizer.usable_prefixes(is_fine_tuned) - {prefix.text, ""})
    built_in = build_in_prefix(files, prefix, others, tokenizer.added_tokens)
    return built_in or note_prefix(files, prefix)


def exported_tasks(model: ExportModel) -> dict[str, str]:
    """Return the prefixes of the model's direction and of those that it was fine-tuned in."""
    prefixes = model.tokenizer.task_prefixes
    return {f"translation_{s}_to_{t}": prefix for (s, t), prefix in prefixes.items()}


def subword_files(tokenizer: SubwordTokenizer) -> dict[str, bytes]:
    """Return our own tokenizer's files, without the local paths that sentencepiece records."""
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


def write_example(model: ExportModel, kind: str, folder: Path, name: str = EXAMPLE) -> None:
    """Write NAME.py, which is the same for all models of a kind, and its settings as NAME.json."""
    if model.family.has_encoder:
        source, settings = "example.py", _example_settings(model, kind)
    else:
        source, settings = "decoder_example.py", decoder_only.example_settings(model, kind)
    if note := reverse_note(model):
        settings["note"] = note
    script = resources.files(__package__).joinpath(source).read_bytes()
    write_files(folder, {f"{name}.py": script, f"{name}.json": as_json(settings)})


def reverse_note(model: ExportModel) -> str:
    """Say how to get the other direction of a model that has learned both to the end."""
    data, source, target = (
        model.config.data,
        model.tokenizer.source_lang,
        model.tokenizer.target_lang,
    )
    if not data.both_directions or data.both_directions_epochs:
        return ""
    return (
        f"this export translates {source} to {target}; for the reverse, export the model with "
        f"-s {target} -t {source}"
    )


def _example_settings(model: ExportModel, kind: str) -> dict[str, object]:
    """Return the steps around an encoder-decoder's tokenizer."""
    tokenizer = model.tokenizer
    assert not isinstance(tokenizer, DecoderOnlyTokenizer)
    settings: dict[str, object] = {
        "format": kind,
        "subwords": tokenizer.subword_method,
        "first_source_id": None,
        "source_lang": tokenizer.source_lang,
        "target_lang": tokenizer.target_lang,
        "prefix": tokenizer.untagged_prefix,
        "tag": f"{tokenizer.tag} " if tokenizer.tag else "",
        "moses": runs_moses(model, kind),
        # transformers knows lower case.
        "lowercase": tokenizer.lowercases and kind in ("ctranslate2", "fairseq"),
    }
    if isinstance(tokenizer, SubwordTokenizer):
        settings["whole_words"] = tokenizer.segmenter.whole_words
    elif tokenizer.added_languages and tokenizer.vocabulary.source.before:
        settings["first_source_id"] = tokenizer.vocabulary.source.before[0]
    return settings


def runs_moses(model: ExportModel, kind: str) -> bool:
    """Return whether the example runs Moses. fairseq runs it itself, but would split a tag."""
    return model.tokenizer.uses_moses and (kind != "fairseq" or bool(model.tokenizer.tag))


def needs_example(model: ExportModel, kind: str) -> bool:
    """Return whether fairseq's own commands leave a step out. Other formats always have one."""
    tokenizer = model.tokenizer
    return kind != "fairseq" or tokenizer.lowercases or bool(tokenizer.source_prefix)
