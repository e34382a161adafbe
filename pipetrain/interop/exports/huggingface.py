"""Exporting a folder that `transformers` opens."""

import json
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.checkpoints.tensor_file import write_tensors
from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.exports import decoder_only, huggingface_classes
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

SHARD_BYTES = 5 * 10**9
"""Weights that take more are spread over several files."""

_BIAS = "final_logits_bias"


class Converted(NamedTuple):
    """A model in the terms of `transformers`, except that its weights still have our names."""

    config: dict[str, Any]
    weights: TensorSource
    text_files: dict[str, bytes]
    """The tokenizer's files and generation_config.json."""


def write(
    model: ExportModel, folder: Path, dtype: str | None = None, wrapped: bool = False
) -> None:
    """Write the config, the weights, the tokenizer and the search settings into `folder`.

    `dtype` rounds the weights. With `wrapped`, a text model goes back into the class that held it.
    """
    config, weights, files = convert(model, wrapped)
    auto = import_extra("transformers.models.auto.modeling_auto", "huggingface")
    if model.family.has_encoder:
        classes = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        tensors = _exported_tensors(model, weights, config)
    else:
        classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        tensors = decoder_only.exported_tensors(model, wrapped)
    config |= {"architectures": [classes[config["model_type"]]], "dtype": dtype or "float32"}
    config = with_tasks(config, exported_tasks(model))
    write_files(folder, files | {"config.json": as_json(config)})
    _write_shards(folder, _rounded(tensors, dtype) if dtype else tensors)


def convert(model: ExportModel, wrapped: bool = False) -> Converted:
    """Convert a pretrained model back to its own class, and one of ours to a class that fits."""
    tokenizer = model.tokenizer
    if isinstance(tokenizer, DecoderOnlyTokenizer):
        config = decoder_only.model_config(model, _published_config(tokenizer), wrapped)
        search = {"generation_config.json": as_json(generation_config(model, ()))}
        return Converted(config, model.weights, decoder_only.tokenizer_files(tokenizer) | search)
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


def _write_shards(folder: Path, tensors: TensorSource) -> None:
    """Write model.safetensors, or several files and their index if it would be too large."""
    shards, room = list[dict[str, str]](), 0
    for key, spec in tensors.specs.items():
        if spec.nbytes > room or not shards:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][key] = key
        room -= spec.nbytes
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    places = dict[str, str]()
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / name, select_tensors(tensors, keys))
        places |= dict.fromkeys(keys, name)
    size = sum(spec.nbytes for spec in tensors.specs.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    write_files(folder, {"model.safetensors.index.json": as_json(index)})


def _rounded(tensors: TensorSource, name: str) -> TensorSource:
    """Return the tensors in the type of this name. A number that is too large for it is refused."""
    dtype = getattr(torch, name)

    def pieces(key: str) -> Iterator[Tensor]:
        for piece in tensors.pieces(key):
            rounded = piece.to(dtype)
            if (rounded.isinf() & piece.isfinite()).any():
                raise UserError(f"{key} has numbers that are too large for {name}. Use bfloat16.")
            yield rounded

    return TensorSource({k: TensorSpec(s.shape, dtype) for k, s in tensors.specs.items()}, pieces)


def _published_config(tokenizer: PretrainedTokenizer | DecoderOnlyTokenizer) -> dict[str, Any]:
    """Return the config that the model came with, without the fields that would now be stale."""
    config = json.loads(dict(tokenizer.files)["config.json"])
    # Older models have the settings of their search here too.
    search = vars(import_extra("transformers", "huggingface").GenerationConfig()).keys()
    kept = {"use_cache", "decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id"}
    stale = search - kept | {"torch_dtype", "_name_or_path"}
    return {key: value for key, value in config.items() if key not in stale}


def _pretrained_config(model: ExportModel, tokenizer: PretrainedTokenizer) -> dict[str, Any]:
    """Return an encoder-decoder's config, updated for what fine-tuning has changed."""
    config, ours, vocabulary = (
        _published_config(tokenizer),
        model.config.model,
        tokenizer.vocabulary,
    )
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
