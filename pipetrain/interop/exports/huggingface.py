"""Exporting a folder that `transformers` opens."""

import json
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from pipetrain.checkpoints.tensor_file import write_tensors
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.interop.exports import huggingface_classes
from pipetrain.interop.exports.generation import generation_config
from pipetrain.interop.exports.model import TABLES, ExportModel, as_json, write_files
from pipetrain.interop.exports.preprocessing import exported_tasks, finalize_tokenizer_files
from pipetrain.interop.exports.pretrained_tokenizer import tokenizer_files
from pipetrain.interop.exports.subword_tokenizer import convert_tokenizer
from pipetrain.interop.huggingface.source_prefix import with_tasks
from pipetrain.interop.weight_mapping import select_tensors, unstack_weights
from pipetrain.models.family import WeightNames
from pipetrain.runtime.tensors import TensorSource, TensorSpec
from pipetrain.schema import Tag, fields_with
from pipetrain.system.extras import import_extra

_BIAS = "final_logits_bias"


class Converted(NamedTuple):
    """A model in the terms of `transformers`, except that its weights still have our names."""

    config: dict[str, Any]
    weights: TensorSource
    text_files: dict[str, bytes]
    """The tokenizer's files and generation_config.json."""


def write(model: ExportModel, folder: Path) -> None:
    """Write the config, the weights, the tokenizer and the search settings into `folder`."""
    config, weights, files = convert(model)
    auto = import_extra("transformers.models.auto.modeling_auto", "huggingface")
    name = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
    config |= {"architectures": [name], "dtype": "float32"}
    config = with_tasks(config, exported_tasks(model))
    write_files(folder, files | {"config.json": as_json(config)})
    write_safetensors(folder / "model.safetensors", _exported_tensors(model, weights, config))


def convert(model: ExportModel) -> Converted:
    """Convert a pretrained model back to its own class, and one of ours to a class that fits."""
    tokenizer = model.tokenizer
    if isinstance(tokenizer, PretrainedTokenizer):
        config, weights = _pretrained_config(model, tokenizer), model.weights
        files, spare = tokenizer_files(tokenizer), range(0)
    else:
        theirs = convert_tokenizer(tokenizer, model.config.model.max_source_positions)
        config, weights = huggingface_classes.convert_model(model, theirs)
        files = theirs.files
        exported_size = huggingface_classes.target_vocab_size(model, theirs)
        spare = range(tokenizer.vocabulary.target.size, exported_size)
    search = {"generation_config.json": as_json(generation_config(model, spare))}
    return Converted(config, weights, finalize_tokenizer_files(model, files) | search)


def weight_names(model: ExportModel) -> WeightNames:
    """Map our weights to their names in the exported class."""
    if model.config.model.origin.is_huggingface:
        return model.family.weight_names()
    return huggingface_classes.weight_names(model)


def write_safetensors(path: Path, tensors: TensorSource) -> None:
    write_tensors(path, tensors, lambda _: {"format": "pt"})


def _pretrained_config(model: ExportModel, tokenizer: PretrainedTokenizer) -> dict[str, Any]:
    """Return the config that the model came with, updated for what fine-tuning has changed."""
    config = json.loads(dict(tokenizer.files)["config.json"])
    ours, vocabulary = model.config.model, tokenizer.vocabulary
    # Older models have the settings of their search here too, where they would now be stale.
    search = vars(import_extra("transformers", "huggingface").GenerationConfig()).keys()
    kept = {"use_cache", "decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id"}
    for key in search - kept | {"torch_dtype", "_name_or_path"}:
        config.pop(key, None)
    config["vocab_size"] = vocabulary.source.size
    if config["model_type"] == "marian":
        config["decoder_vocab_size"] = vocabulary.target.size
    if ours.origin.is_t5:
        return config | {"dropout_rate": ours.dropout}
    return config | {key: getattr(ours, key) for key in fields_with(Tag.DROPOUT)}


def _exported_tensors(
    model: ExportModel, weights: TensorSource, config: dict[str, Any]
) -> TensorSource:
    """Return the weights under their names. A tied table is stored once if the class ties it."""
    names, kind = weight_names(model), config["model_type"]
    theirs = unstack_weights(weights, names, model.family.part_sizes())
    keys = {key: key for key in theirs.specs}
    source, target, output = (names[table][0] for table in TABLES)
    is_t5 = model.config.model.origin.is_t5
    may_share = config.get("share_encoder_decoder_embeddings", True)
    if may_share and kind != "fsmt":
        keys["shared.weight" if is_t5 else "model.shared.weight"] = source
    ties = model.family.ties()
    # T5's config has another use for this field, and its class always ties.
    if ties[0] and may_share and (is_t5 or config.get("tie_word_embeddings", True)):
        for name in compress((source, target, output), ties):
            if name != source or kind != "fsmt":  # FSMT has no `shared` to store it under.
                del keys[name]
    theirs = select_tensors(theirs, keys)
    if bias := theirs.specs.get(_BIAS):
        return theirs | TensorSource({_BIAS: TensorSpec((1, bias.size), bias.dtype)}, theirs.pieces)
    return theirs
