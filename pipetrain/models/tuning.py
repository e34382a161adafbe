"""Training only a part of a model: --freeze and LoRA, laid over any family's blocks."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import nn

from pipetrain.errors import UserError, did_you_mean
from pipetrain.models.family import Family
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.lora import LoRA
from pipetrain.objectives.objective import Objective
from pipetrain.planning.blocks import Block
from pipetrain.runtime.building import outline_modules
from pipetrain.schema import LORA_TARGETS, ModelConfig

_GROUPS = {
    "encoder": ["source_embedding", "encoder", "encoder_norm"],
    "decoder": ["target_embedding", "decoder", "output"],
    "embeddings": ["source_embedding", "target_embedding"],
}


def tuned_blocks(family: Family, objective: Objective, frozen_bf16: bool = False) -> list[Block]:
    config, blocks = family.config, family.blocks(objective)
    if not (config.freeze or config.lora_rank):
        return blocks
    if not family.is_builtin:
        raise UserError(
            "--freeze and --lora-rank are for pipetrain's own layers. In a model from "
            "--model-factory, call requires_grad_(False) on what is not to be trained."
        )
    adapted = [block._replace(module=partial(_with_adapters, block, config)) for block in blocks]
    frozen = _frozen_paths(outline_modules(adapted), config)
    return [
        block._replace(
            module=partial(_with_frozen, block, frozen[block.name][0], frozen_bf16),
            frozen=frozen[block.name][1],
            variant=frozen[block.name][0],
        )
        for block in adapted
    ]


def without_tuning(config: ModelConfig) -> ModelConfig:
    """The model that is left once its adapters are merged."""
    return replace(
        config, freeze=None, lora_rank=0, lora_alpha=None, lora_targets=list(LORA_TARGETS)
    )


def lora_alpha(config: ModelConfig) -> float:
    return config.lora_alpha or 2.0 * config.lora_rank


def _with_adapters(block: Block, config: ModelConfig) -> nn.Module:
    module = block.build()
    for layer in list(module.modules()) if config.lora_rank else []:
        if isinstance(layer, Linear):
            adapted = [role in config.lora_targets for role in layer.roles]
            if any(adapted):
                layer.lora = LoRA(layer.weight.shape, adapted, config.lora_rank, lora_alpha(config))
    return module


def _frozen_paths(
    modules: dict[str, nn.Module], config: ModelConfig
) -> dict[str, tuple[frozenset[str], bool]]:
    """For each block, the paths of its frozen weights, and whether those are all that it has."""
    weights = {
        f"{name}.{path}": weight
        for name, module in modules.items()
        for path, weight in module.named_parameters()
    }
    # A tied weight is one object here, so naming it once freezes it everywhere.
    for name in _named(list(weights), config.freeze or []):
        weights[name].requires_grad_(False)
    for name, weight in weights.items():
        if config.lora_rank and ".lora." not in name:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError(f"--freeze {','.join(config.freeze or [])} leaves no weight to train.")
    paths = {}
    for name, module in modules.items():
        own = dict(module.named_parameters())
        frozen = frozenset(path for path, weight in own.items() if not weight.requires_grad)
        paths[name] = frozen, len(frozen) == len(own)
    return paths


def _named(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        parts = _GROUPS.get(pattern, [pattern])
        own = {n for n in names for p in parts if fnmatchcase(n, p) or fnmatchcase(n, f"{p}.*")}
        if not own:
            raise UserError(
                f"--freeze has {pattern}, which names no weight of this model."
                + did_you_mean(pattern, [*_GROUPS, *(name.rpartition(".")[0] for name in names)])
                + f" Expected {', '.join(_GROUPS)}, or the start of a name such as {names[-1]}."
            )
        found |= own
    return found


def _with_frozen(block: Block, paths: frozenset[str], in_bf16: bool) -> nn.Module:
    module = block.build()
    for path in paths:
        weight = module.get_parameter(path).requires_grad_(False)
        # Norms and biases are small, and gain most from precision.
        if in_bf16 and weight.dim() == 2 and path.endswith("weight"):
            weight.data = weight.data.to(torch.bfloat16)
    return module
