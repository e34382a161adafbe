"""Adding to stored weights, and merging into them, the adapters and new rows of fine-tuning."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pipetrain.models.family import Family
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.token_tables import read_rows, replace_rows
from pipetrain.models.tuning import TABLE_BLOCKS, TrainedRows, adapted_blocks
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.building import build_meta_modules
from pipetrain.runtime.tensors import TensorSource, TensorSpec


def adapter_outlines(family: Family) -> dict[str, LoRA]:
    """Return the adapters' outlines, each under the name of the layer that it adapts."""
    if not family.config.lora_rank:
        return {}
    modules = build_meta_modules(adapted_blocks(family, SmoothedCrossEntropy(0)))
    return {
        f"{block}.{path.removesuffix('.lora')}": part
        for block, module in modules.items()
        for path, part in module.named_modules()
        if isinstance(part, LoRA)
    }


def merge_adapters(weights: TensorSource, family: Family) -> TensorSource:
    """Return the weights of `family` with its adapters and new rows put into their matrices."""
    weights = merge_trained_rows(weights)
    layers = {f"model/{layer}": lora for layer, lora in adapter_outlines(family).items()}

    def read(key: str) -> Tensor:
        layer = key.removesuffix(".weight")
        lora, down, up = layers[layer], *(weights.read(f"{layer}.lora.{p}") for p in ("down", "up"))
        return lora.merge(weights.read(key), down, up)

    plain = {key: spec for key, spec in weights.specs.items() if ".lora." not in key}
    sums = {
        f"{layer}.weight": TensorSpec(plain[f"{layer}.weight"].shape, lora.up.dtype)
        for layer, lora in layers.items()
    }
    return TensorSource(plain, weights.pieces) | TensorSource.lazy(sums, read)


def add_adapters(weights: TensorSource, family: Family) -> TensorSource:
    """Add adapters that change nothing yet: `up` is zero, and `down` is drawn as torch would."""
    specs = {
        f"model/{layer}.lora.{name}": TensorSpec.of(weight)
        for layer, lora in adapter_outlines(family).items()
        for name, weight in lora.named_parameters()
    }

    def initial_value(key: str) -> Tensor:
        shape, dtype = specs[key]
        bound = shape[1] ** -0.5 if key.endswith("down") else 0.0
        generator = torch.Generator().manual_seed(derive_seed(family.seed, key))
        return torch.empty(shape, dtype=dtype).uniform_(-bound, bound, generator=generator)

    return weights | TensorSource.lazy(specs, initial_value)


def stored_new_rows(weights: TensorSource) -> TrainedRows:
    """Return the ids of the rows that are stored apart from their tables."""
    keys = {table: f"model/{table}.new_rows.ids" for table in TABLE_BLOCKS}
    return {t: tuple(weights.read(key).tolist()) for t, key in keys.items() if key in weights.specs}


def merge_trained_rows(weights: TensorSource) -> TensorSource:
    """Put the rows that are stored apart into their tables. Nothing is read until they are."""
    result = weights
    for table in TABLE_BLOCKS:
        if (prefix := f"model/{table}.new_rows.") + "ids" in weights.specs:
            key = f"model/{table}.weight"
            specs = {k: spec for k, spec in result.specs.items() if not k.startswith(prefix)}
            spec = TensorSpec(specs[key].shape, weights.specs[f"{prefix}weight"].dtype)
            filled = TensorSource({key: spec}, partial(_merged_table, weights, prefix))
            result = TensorSource(specs, result.pieces) | filled
    return result


def add_trained_rows(weights: TensorSource, rows: TrainedRows) -> TensorSource:
    """Add a copy of these rows of each table, to be trained in their place."""
    result = weights
    for table, ids in rows.items():
        key, prefix = f"model/{table}.weight", f"model/{table}.new_rows."
        spec = TensorSpec((len(ids), weights.specs[key].shape[1]), torch.float32)
        read = partial(_copy_rows, weights, key, ids)
        result |= TensorSource.lazy({f"{prefix}weight": spec}, read)
        result |= TensorSource.of({f"{prefix}ids": torch.tensor(ids)})
    return result


def _merged_table(weights: TensorSource, prefix: str, key: str) -> Iterator[Tensor]:
    """Yield the pieces of a table with its new rows put in."""
    ids = weights.read(f"{prefix}ids").tolist()
    return replace_rows(weights, key, ids, partial(weights.read, f"{prefix}weight")).pieces(key)


def _copy_rows(weights: TensorSource, key: str, ids: tuple[int, ...], _: str) -> Tensor:
    """Read a table's rows. The last argument is the key that `TensorSource.lazy` passes."""
    return read_rows(weights, key, ids)
