"""Stored weights for a model that differs from theirs: in its adapters, or by new tokens."""

from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor

from pipetrain.models.family import Family
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.tuning import tuned_blocks
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.building import outline_modules
from pipetrain.runtime.tensors import Spec, TensorSource, as_pieces

_TABLES = ("source_embedding.weight", "target_embedding.weight", "output.weight", "output.bias")


def adapters(family: Family) -> dict[str, LoRA]:
    """Their outlines, each under the name of the layer that it adapts."""
    if not family.config.lora_rank:
        return {}
    modules = outline_modules(tuned_blocks(family, SmoothedCrossEntropy(0)))
    return {
        f"{block}.{path.removesuffix('.lora')}": part
        for block, module in modules.items()
        for path, part in module.named_modules()
        if isinstance(part, LoRA)
    }


def merged(weights: TensorSource, family: Family) -> TensorSource:
    """The weights of `family` with its adapters added into their matrices."""
    found = {f"model/{layer}": lora for layer, lora in adapters(family).items()}

    def read(key: str) -> Tensor:
        layer = key.removesuffix(".weight")
        lora, down, up = found[layer], *(weights.read(f"{layer}.lora.{p}") for p in ("down", "up"))
        return torch.addmm(weights.read(key).to(up.dtype), lora.spread(up), down, alpha=lora.scale)

    plain = {key: spec for key, spec in weights.specs.items() if ".lora." not in key}
    sums = {
        f"{layer}.weight": Spec(plain[f"{layer}.weight"].shape, lora.up.dtype)
        for layer, lora in found.items()
    }
    return TensorSource(plain, weights.pieces) | TensorSource.lazy(sums, read)


def with_new_adapters(weights: TensorSource, family: Family) -> TensorSource:
    """They start as no change: `up` is zero, and `down` is drawn as a torch layer's matrix is."""
    specs = {
        f"model/{layer}.lora.{name}": Spec.of(weight)
        for layer, lora in adapters(family).items()
        for name, weight in lora.named_parameters()
    }

    def first(key: str) -> Tensor:
        shape, dtype = specs[key]
        bound = shape[1] ** -0.5 if key.endswith("down") else 0.0
        generator = torch.Generator().manual_seed(derive_seed(family.seed, key))
        return torch.empty(shape, dtype=dtype).uniform_(-bound, bound, generator=generator)

    return weights | TensorSource.lazy(specs, first)


def with_new_rows(weights: TensorSource, outline: Mapping[str, Spec]) -> TensorSource:
    """A new token starts as the mean of the others, which disturbs the model least."""
    specs = {}
    for name in _TABLES:
        stored = weights.specs.get(f"model/{name}")
        if stored and name in outline and outline[name].shape[0] > stored.shape[0]:
            specs[f"model/{name}"] = Spec((outline[name].shape[0], *stored.shape[1:]), stored.dtype)

    def pieces(key: str) -> Iterator[Tensor]:
        stored = weights.specs[key]
        rows, width = stored.shape[0], stored.size // stored.shape[0]
        whole_rows = as_pieces(weights.pieces(key), 256 * width)
        total = sum(part.view(-1, width).sum(0, dtype=torch.float64) for part in whole_rows)
        new = torch.as_tensor(total / rows).to(stored.dtype).repeat(specs[key].shape[0] - rows)
        return as_pieces(chain(weights.pieces(key), [new]))

    return weights | TensorSource(specs, pieces)
