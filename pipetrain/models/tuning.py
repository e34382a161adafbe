"""Training only a part of a model: --freeze and LoRA, laid over any family's blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import nn

from pipetrain.errors import UserError, did_you_mean
from pipetrain.models.family import Family
from pipetrain.models.layers.linear import Linear
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.new_rows import NewRows
from pipetrain.models.quantizing import matrix_paths, quantize_blocks
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.objective import Objective
from pipetrain.planning.blocks import Block
from pipetrain.runtime.building import build_meta_modules
from pipetrain.schema import LORA_TARGETS, ModelConfig

TABLE_BLOCKS = ("source_embedding", "target_embedding", "output")
"""The blocks whose `weight` is a table with a row for each token."""
TrainedRows = Mapping[str, tuple[int, ...]]
"""The rows that are trained apart from their table, by the first block that has the table."""

_GROUPS = {
    "encoder": ["source_embedding", "encoder", "encoder_norm"],
    "decoder": ["target_embedding", "decoder", "output"],
    "embeddings": ["source_embedding", "target_embedding"],
}


def tuned_blocks(
    family: Family,
    objective: Objective,
    frozen_bf16: bool = False,
    trained_rows: TrainedRows | None = None,
) -> list[Block]:
    """Return the family's blocks with their adapters, frozen weights and new rows.

    --quantize applies to the frozen matrices or, in a model that freezes nothing, to all.
    """
    config = family.config
    if not (config.freeze or config.lora_rank or config.is_quantized or trained_rows):
        return family.blocks(objective)
    blocks = _add_new_rows(adapted_blocks(family, objective), trained_rows or {})
    modules = build_meta_modules(blocks)
    frozen = _frozen_paths(modules, config)
    if all(all_frozen for _, all_frozen in frozen.values()):
        raise UserError(f"--freeze {','.join(config.freeze or [])} leaves no weight to train.")
    blocks = [
        block._replace(
            module=partial(_build_frozen, block, frozen[block.name][0], frozen_bf16),
            frozen=frozen[block.name][1],
            variant=(block.variant, frozen[block.name][0]),
        )
        for block in blocks
    ]
    if not config.is_quantized:
        return blocks
    matrices = {name: matrix_paths(module) for name, module in modules.items()}
    if config.freeze or config.lora_rank:
        matrices = {name: paths & frozen[name][0] for name, paths in matrices.items()}
    if not any(matrices.values()):
        raise UserError(
            f"--quantize is for frozen matrices, and --freeze {','.join(config.freeze or [])} "
            "names none. Freeze a layer or the embeddings, or leave --quantize out."
        )
    return quantize_blocks(blocks, matrices, config.quantize)


def adapted_blocks(family: Family, objective: Objective) -> list[Block]:
    """Return the family's blocks with their adapters, and with nothing frozen yet."""
    if not family.can_be_tuned:
        raise UserError(
            "--freeze, --lora-rank and --quantize are for pipetrain's own layers. In a model from "
            "--model-factory, call requires_grad_(False) on what is not to be trained."
        )
    blocks, config = family.blocks(objective), family.config
    return [block._replace(module=partial(_build_with_adapters, block, config)) for block in blocks]


def frozen_tables(family: Family) -> set[str]:
    """Return the blocks whose table of tokens is not trained."""
    modules = build_meta_modules(adapted_blocks(family, SmoothedCrossEntropy(0)))
    frozen = _frozen_paths(modules, family.config)
    return {t for t in TABLE_BLOCKS if t in frozen and "weight" in frozen[t][0]}


def without_tuning(config: ModelConfig) -> ModelConfig:
    """Return the config of the model that is left once its adapters are merged."""
    no_adapters = replace(config, lora_rank=0, lora_alpha=None, lora_targets=list(LORA_TARGETS))
    return replace(no_adapters, freeze=None, quantize="none")


def for_decoding(stored: ModelConfig, quantize: str | None) -> ModelConfig:
    """Return the config that decodes a stored model. Without --quantize, it is held as trained.

    Adapters stay beside quantised matrices, whose rounding would swallow much of what they add.
    """
    if (quantize or stored.quantize) == "none":
        return without_tuning(stored)
    return replace(stored, freeze=None, quantize=quantize) if quantize else stored


def lora_alpha(config: ModelConfig) -> float:
    """Return --lora-alpha, which is twice the rank by default."""
    return config.lora_alpha or 2.0 * config.lora_rank


def adapter_settings(config: ModelConfig) -> dict[str, object]:
    """Return the adapters' keys in one spelling, so that equal adapters compare equal."""
    return {
        "lora_rank": config.lora_rank,
        "lora_alpha": lora_alpha(config),
        "lora_targets": [target for target in LORA_TARGETS if target in config.lora_targets],
    }


def _add_new_rows(blocks: Sequence[Block], rows: TrainedRows) -> list[Block]:
    """Give the tables their new rows, which are tied wherever the table is."""
    result, owners = [], dict[str, str]()
    for block in blocks:
        tie = block.shares.get("weight")
        owner = owners.setdefault(tie, block.name) if tie else block.name
        if owner in rows:
            paths = ["new_rows.weight", "new_rows.ids"] if tie else []
            shares = block.shares | {path: f"{tie} {path}" for path in paths}
            block = block._replace(
                module=partial(_build_with_new_rows, block, rows[owner]), shares=shares
            )
        result.append(block)
    return result


def _build_with_new_rows(block: Block, ids: Sequence[int]) -> nn.Module:
    """Build the block's module with a trainable copy of these rows beside its table."""
    module = block.build()
    module.new_rows = NewRows(ids, module.weight.shape[1])
    return module


def _build_with_adapters(block: Block, config: ModelConfig) -> nn.Module:
    """Build the block's module with a LoRA on each projection that --lora-targets names."""
    module = block.build()
    for layer in list(module.modules()):
        if config.lora_rank and isinstance(layer, Linear):
            adapted = [role in config.lora_targets for role in layer.roles]
            if any(adapted):
                rank, sizes = config.lora_rank, tuple(layer.parts.values())
                layer.lora = LoRA(layer.weight.shape, adapted, rank, lora_alpha(config), sizes)
    return module


def _frozen_paths(
    modules: dict[str, nn.Module], config: ModelConfig
) -> dict[str, tuple[frozenset[str], bool]]:
    """Return, for each block, the paths of its frozen weights and whether all are frozen."""
    weights = {
        f"{name}.{path}": weight
        for name, module in modules.items()
        for path, weight in module.named_parameters()
        if not path.startswith("new_rows.")  # New tokens are always learned.
    }
    # A tied weight is one object here, so naming it once freezes it everywhere.
    for name in _match_patterns(list(weights), config.freeze or []):
        weights[name].requires_grad_(False)
    for name, weight in weights.items():
        if config.lora_rank and ".lora." not in name:
            weight.requires_grad_(False)
    paths = {}
    for name, module in modules.items():
        parameters = dict(module.named_parameters())
        frozen = frozenset(path for path, weight in parameters.items() if not weight.requires_grad)
        paths[name] = frozen, len(frozen) == len(parameters)
    return paths


def _match_patterns(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Return the weights that the patterns of --freeze match. Each must match at least one."""
    matched = set()
    for pattern in patterns:
        parts = _GROUPS.get(pattern, [pattern])
        matches = {n for n in names for p in parts if fnmatchcase(n, p) or fnmatchcase(n, f"{p}.*")}
        if not matches:
            blocks = {name.partition(".")[0] for name in names}
            groups = [group for group, members in _GROUPS.items() if blocks.intersection(members)]
            raise UserError(
                f"--freeze has {pattern}, which names no weight of this model."
                + did_you_mean(pattern, [*groups, *(name.rpartition(".")[0] for name in names)])
                + f" Expected {', '.join(groups)}, or the start of a name such as {names[-1]}."
            )
        matched |= matches
    return matched


def _build_frozen(block: Block, paths: frozenset[str], in_bf16: bool) -> nn.Module:
    """Build the block's module with these weights frozen, and its matrices in bf16 if asked."""
    module = block.build()
    for path in paths:
        weight = module.get_parameter(path).requires_grad_(False)
        # Norms and biases are small, and gain most from precision.
        if in_bf16 and weight.dim() == 2 and path.endswith("weight"):
            weight.data = weight.data.to(torch.bfloat16)
    return module
