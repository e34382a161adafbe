"""Exporting a LoRA run's adapters as a folder that `peft` opens."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch

from pipetrain.checkpoints.compatibility import check_same_model
from pipetrain.errors import UserError
from pipetrain.interop.exports import huggingface
from pipetrain.interop.exports.model import ExportModel, as_json, write_files
from pipetrain.interop.huggingface.adapter import BASE
from pipetrain.interop.huggingface.loading import open_pretrained
from pipetrain.interop.huggingface.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB,
    HubRepository,
    open_repository,
)
from pipetrain.interop.weight_mapping import unstack_weights
from pipetrain.models.family import part_sizes_in
from pipetrain.models.tuned_weights import adapter_outlines
from pipetrain.models.tuning import lora_alpha
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config, ModelConfig

log = logging.getLogger(__name__)

_TEXT_MODEL = "model.language_model"
"""The module in which a wrapper such as `gemma3` holds its text model."""


def write(model: ExportModel, folder: Path, destination: Path) -> None:
    """Write the adapters into `folder`, and their base too unless the hub has it.

    `destination` is where the folder will be moved to, as the user wrote it.
    """
    config = model.config.model
    if not config.lora_rank:
        raise UserError(
            "--format peft writes the adapters of a run with --lora-rank, and this model has none. "
            "Use --format huggingface."
        )
    wrapped = bool(config.origin.huggingface and config.origin.huggingface.wrapped)
    their_names, names, targets = huggingface.weight_names(model), {}, set()
    loras = adapter_outlines(model.family)
    for layer, lora in loras.items():
        parts = zip(their_names[f"{layer}.weight"], lora.adapted, strict=True)
        modules = [part.removesuffix(".weight") for part, adapted in parts if adapted]
        if wrapped:
            modules = [_TEXT_MODEL + module.removeprefix("model") for module in modules]
        targets |= {module.rpartition(".")[2] for module in modules}
        for factor, their_name in (("down", "lora_A"), ("up", "lora_B")):
            keys = (f"base_model.model.{module}.{their_name}.weight" for module in modules)
            names[f"{layer}.lora.{factor}"] = tuple(keys)
    write_files(folder, huggingface.convert(model).text_files)

    base = model.without_adapters()
    if repository := _find_on_hub(base):
        name, revision = repository.repo_id, repository.commit
    else:
        # Without the dot, transformers would look for a folder that has moved on the hub.
        name, revision = f"{'' if destination.is_absolute() else './'}{destination / BASE}", None
        (folder / BASE).mkdir()
        huggingface.write(base, folder / BASE, wrapped=wrapped)
        log.info(f"the weights that it adapts were not found on the hub, so they go to {name}")
    # A wrapper's vision part has modules of the same names, so those of the text get a pattern.
    pattern = rf"{re.escape(_TEXT_MODEL)}\..*\.({'|'.join(sorted(targets))})"
    adapter_config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if model.family.has_encoder else "CAUSAL_LM",
        "inference_mode": True,
        "base_model_name_or_path": name,
        "revision": revision,
        "r": config.lora_rank,
        "lora_alpha": lora_alpha(config),
        "target_modules": pattern if wrapped else sorted(targets),
    }
    write_files(folder, {ADAPTER_CONFIG: as_json(adapter_config)})
    weights = model.stored.with_prefix(*(f"model/{name}" for name in names))
    part_sizes = part_sizes_in({f"{layer}.lora": lora for layer, lora in loras.items()})
    factors = unstack_weights(weights, names, part_sizes)
    huggingface.write_safetensors(folder / ADAPTER_WEIGHTS[0], factors)


def _find_on_hub(base: ExportModel) -> HubRepository | None:
    """Return the hub's commit that --finetune-from-model now names, if that equals `base`.

    A local folder is never named: it may change, and its path means nothing on another machine.
    """
    name = base.config.checkpoint.finetune_from_model or ""
    if not name.startswith(HUB):
        return None
    try:
        repository = open_repository(name)
        assert isinstance(repository, HubRepository)
        if not repository.find("config.json") or repository.find(ADAPTER_CONFIG):
            return None
        published = open_pretrained(f"{HUB}{repository.repo_id}@{repository.commit}", True, None)
        check_same_model(
            _without_search_rules(published.config), _without_search_rules(base.config), name, ""
        )
    except UserError as error:
        log.info(str(error).partition("\n")[0])
        return None
    return repository if _have_equal_weights(published.weights, base.stored) else None


def _without_search_rules(config: Config) -> ModelConfig:
    """Return the model without the rules of its search, which the adapter brings itself."""
    if not (details := config.model.origin.huggingface):
        return config.model
    details = replace(details, early_stopping="", forces_end=False, banned=[], renormalizes=False)
    return replace(config.model, pretrained=details.to_json())


def _have_equal_weights(published: TensorSource, stored: TensorSource) -> bool:
    """Compare two models' weights in the precision of `stored`, which --frozen-bf16 lowers."""
    shapes = [{key: spec.shape for key, spec in s.specs.items()} for s in (published, stored)]
    return shapes[0] == shapes[1] and all(
        torch.equal(theirs.to(ours.dtype), ours)
        for key in stored.specs
        for theirs, ours in zip(published.pieces(key), stored.pieces(key), strict=True)
    )
