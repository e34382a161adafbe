"""Merging the tensors of a PEFT adapter into its base, so that it computes what PEFT does.

Tensors go by the names of transformers here. A LookupError says what does not fit.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.checkpoints.compatibility import vocabulary_sizes
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.interop.huggingface.decoder_weights import text_model_name
from pipetrain.interop.weight_mapping import select_tensors, unstack_weights
from pipetrain.models.families import family_of
from pipetrain.models.token_tables import replace_rows, resize_table
from pipetrain.models.transformer import TransformerFamily
from pipetrain.models.tuning import TABLE_BLOCKS
from pipetrain.runtime.tensors import TensorSource, TensorSpec

_DEFAULT_ALPHA = 8
_SIZE_FIELDS = ("vocab_size", "decoder_vocab_size")
_FACTORS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
_BIAS, _MAGNITUDE = "lora_B.bias", "lora_magnitude_vector"
_TOKENS = "token_adapter.trainable_tokens_delta"
# A tensor's name is that of a module of the base, and then that of a part of its adapter.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<part>lora_\w+(\.\w+)?|(token_adapter|base_layer|original_module|modules_to_save)\..+"
    r"|weight|bias)"
)
_BASE_PART = re.compile(r"(token_adapter\.)?(base_layer\.|original_module\.)?(weight|bias)")
_TABLE = re.compile(r"((language_)?model\.)*(shared|((en|de)coder\.)?embed_tokens|lm_head)")
_Parts = dict[str, str]
"""The keys of one module's tensors, by the names of its parts."""


def needed_table_sizes(
    adapter: TensorSource, config: Mapping[str, Any], base_config: Mapping[str, Any]
) -> dict[str, int]:
    """Return the sizes that the adapter needs of the base's tables, by their fields in a config."""
    saved, needed = {}, dict[str, int]()
    base_config = base_config.get("text_config") or base_config
    for module, parts in _group_by_module(adapter).items():
        if not _TABLE.fullmatch(module):
            continue
        is_source = module.endswith(("shared", "encoder.embed_tokens"))
        field = "vocab_size" if is_source else "decoder_vocab_size"
        for part, key in parts.items():
            if part == "lora_embedding_A":
                saved[field] = adapter.specs[key].shape[-1]
            elif part == "lora_B.weight" or _BASE_PART.fullmatch(part):
                saved[field] = adapter.specs[key].shape[0]
            elif part == _TOKENS:
                rows = base_config.get(field) or base_config.get("vocab_size", 0)
                needed[field] = max([rows, *(token + 1 for token in _token_ids(config, module))])
    sizes = needed | saved
    if sizes and base_config.get("share_encoder_decoder_embeddings", True):
        return dict.fromkeys(_SIZE_FIELDS, max((saved or needed).values()))
    return sizes


def merge_peft_adapter(
    base: Checkpoint, adapter: TensorSource, config: Mapping[str, Any], sizes: Mapping[str, int]
) -> TensorSource:
    """Return all of the adapted model's tensors, with a tied table under each of its names."""
    weights, tied = _base_tensors(base, sizes)
    is_decoder_only = base.config.model.origin.is_decoder_only
    # The config's patterns go by a module's name in the adapter, which may be that in a wrapper.
    modules = [
        (module, adapted, parts)
        for adapted, parts in _group_by_module(adapter).items()
        if (module := _in_text_model(adapted) if is_decoder_only else adapted)
    ]
    # PEFT loads saved base tensors into the base's own weights, and so into those tied to them.
    for module, adapted, parts in modules:
        is_copy = any(_is_named(adapted, name) for name in config.get("modules_to_save") or [])
        for part in list(filter(_BASE_PART.fullmatch, parts)):
            if "." in part or not is_copy:
                key, kind = parts.pop(part), part.rpartition(".")[2]
                for name in tied.get(module, [module]):
                    weights = _replace_weight(weights, f"{name}.{kind}", adapter, key)

    # The rest belongs to one module, and unties it. No side reads its tokens through `shared`.
    for module, adapted, parts in modules:
        is_shared = module.endswith("shared")
        if tokens := parts.pop(_TOKENS, None):
            ids = _token_ids(config, adapted)
            is_input = is_shared or module == "model.embed_tokens"
            names = tied[module] if is_input else [module]
            if module == "shared":  # T5's config claims a tied output even where it has none.
                names = sorted({*names, "lm_head"})
            for name in names:
                weights = _merge_trainable_tokens(weights, f"{name}.weight", adapter, tokens, ids)
        if is_shared:
            continue
        for kind in ("weight", "bias"):
            parts.pop(f"modules_to_save.{kind}", None)  # PEFT stores a copy under `kind`.
            if copy := parts.pop(kind, None):
                weights = _replace_weight(weights, f"{module}.{kind}", adapter, copy)
        if parts:
            weights = _merge_lora(weights, module, adapter, parts, config, _alpha(config, adapted))
    return weights


def _in_text_model(module: str) -> str | None:
    """Return a module's name in a plain language model, or None if it is of a vision part."""
    name = text_model_name(f"{module}.weight")
    return name and name.removesuffix(".weight")


def _group_by_module(adapter: TensorSource) -> dict[str, _Parts]:
    """Group the adapter's keys by the base module that they belong to."""
    modules: dict[str, _Parts] = defaultdict(dict)
    for key in adapter.specs:
        if not (match := _KEY.fullmatch(key)):
            raise LookupError(f"has the tensor {key}, which is no part of a LoRA adapter")
        modules[match["module"]][match["part"]] = key
    return modules


def _base_tensors(
    base: Checkpoint, sizes: Mapping[str, int]
) -> tuple[TensorSource, dict[str, list[str]]]:
    """Return the base's tensors with every table resized, and the modules of each table's tie."""
    config = base.config.model
    family = family_of(config)(config, dictionary_vocabulary(*vocabulary_sizes(base)))
    assert isinstance(family, TransformerFamily)
    names, tables = family.weight_names(), [f"{table}.weight" for table in TABLE_BLOCKS]
    tie = list(compress(tables, family.ties()))
    copies = {f"model/{table}": f"model/{tie[0]}" for table in tie}
    with_copies = base.weights | select_tensors(base.weights, copies)
    weights = unstack_weights(with_copies, names, family.part_sizes())

    source, target = (sizes.get(field) for field in _SIZE_FIELDS)
    for table, size in zip(tables, [source, target, target], strict=True):
        if size and table in names:
            weights = resize_table(weights, names[table][0], size)
    if target and "model/output.bias" in base.weights.specs:  # transformers adds zeros to it.
        bias = base.weights.read("model/output.bias")
        weights |= TensorSource.of({names["output.bias"][0]: F.pad(bias, (0, target - len(bias)))})

    modules = {table: names[table][0].removesuffix(".weight") for table in tables if table in names}
    tied = {modules[t]: [modules[other] for other in (tie if t in tie else [t])] for t in modules}
    if inputs := modules.get(tables[0]):
        shared = inputs.replace("encoder.embed_tokens", "shared")
        tied[shared] = tied[inputs] if tables[0] in tie else []
    return weights, tied


def _replace_weight(
    weights: TensorSource, name: str, adapter: TensorSource, key: str
) -> TensorSource:
    """Return the weights with `name` replaced by the adapter's tensor `key`."""
    _check_shape(weights, name, adapter.specs[key].shape)
    return weights | select_tensors(adapter, {name: key})


def _merge_trainable_tokens(
    weights: TensorSource, name: str, adapter: TensorSource, key: str, ids: list[int]
) -> TensorSource:
    """Put PEFT's trainable tokens into a table. Despite their name, they are rows, not deltas."""
    _check_shape(weights, name)
    if adapter.specs[key].shape != (len(ids), weights.specs[name].shape[1]):
        raise LookupError(f"has other rows in {key} than its trainable_token_indices name")
    return replace_rows(weights, name, ids, partial(adapter.read, key))


def _merge_lora(
    weights: TensorSource,
    module: str,
    adapter: TensorSource,
    parts: _Parts,
    config: Mapping[str, Any],
    alpha: float,
) -> TensorSource:
    """Return the weights with one module's LoRA or DoRA factors merged in."""
    is_embedding = "lora_embedding_A" in parts
    factors = _EMBEDDING_FACTORS if is_embedding else _FACTORS
    optional = () if is_embedding else (_MAGNITUDE, _BIAS)
    if misfits := (parts.keys() ^ set(factors)) - set(optional):
        part = min(misfits)
        problem = "lacks" if part in factors else "has, in a form that is not implemented,"
        raise LookupError(f"{problem} {module}.{part}")
    (rank, inputs), (outputs, _) = (adapter.specs[parts[factor]].shape for factor in factors)
    shape, name = (inputs, outputs) if is_embedding else (outputs, inputs), f"{module}.weight"
    _check_shape(weights, name, shape)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def read(part: str) -> Tensor:
        return adapter.read(parts[part]).float()

    def read_merged(key: str) -> Tensor:
        stored = weights.read(key).float()
        if key != name:
            return stored.add_(read(_BIAS), alpha=scale)
        down, up = map(read, factors)
        matrix = stored.addmm_(*((down.T, up.T) if is_embedding else (up, down)), alpha=scale)
        if _MAGNITUDE in parts:  # DoRA learns each row's length apart from its direction.
            matrix *= (read(_MAGNITUDE) / torch.linalg.vector_norm(matrix, dim=1))[:, None]
        return matrix

    specs = {name: TensorSpec(shape, torch.float32)}
    if _BIAS in parts:
        _check_shape(weights, f"{module}.bias", (outputs,))
        specs[f"{module}.bias"] = TensorSpec((outputs,), torch.float32)
    return weights | TensorSource.lazy(specs, read_merged)


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """Return the alpha of the first pattern that matches the end of the module's name."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return config.get("lora_alpha", _DEFAULT_ALPHA)


def _token_ids(config: Mapping[str, Any], module: str) -> list[int]:
    """Return the ids of the trainable tokens of this module's table."""
    ids = config.get("trainable_token_indices") or []
    if isinstance(ids, dict):
        return next((ids[name] for name in ids if _is_named(module, name)), [])
    return ids


def _is_named(module: str, name: str) -> bool:
    """Return whether the module's dotted path ends with `name`, as PEFT matches names."""
    return f".{module}".endswith(f".{name}")


def _check_shape(weights: TensorSource, name: str, shape: tuple[int, ...] | None = None) -> None:
    """Raise unless the base has this weight, and with this shape if one is given."""
    if name not in weights.specs:
        raise LookupError(f"changes {name}, which the model lacks")
    if shape and shape != weights.specs[name].shape:
        raise LookupError(f"is for {name} of shape {shape}, not {weights.specs[name].shape}")
