"""A LoRA run's adapters, as `peft` opens them."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from pipetrain.checkpoints.fit import check_same_model
from pipetrain.errors import UserError
from pipetrain.interop.exports import huggingface
from pipetrain.interop.exports.model import Model, as_json, write_files
from pipetrain.interop.huggingface.adapter import BASE
from pipetrain.interop.huggingface.opening import open_pretrained
from pipetrain.interop.huggingface.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB,
    HubRepository,
    open_repository,
)
from pipetrain.interop.naming import unstack_weights
from pipetrain.models.adapting import adapters
from pipetrain.models.family import part_sizes_in
from pipetrain.models.tuning import lora_alpha
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config, ModelConfig
from pipetrain.schema.pretrained import Pretrained

log = logging.getLogger(__name__)


def write(model: Model, folder: Path, destination: Path) -> None:
    """`destination` is where the folder will be, as the user wrote it."""
    ours = model.config.model
    if not ours.lora_rank:
        raise UserError(
            "--format peft writes the adapters of a run with --lora-rank, and this model has none. "
            "Use --format huggingface."
        )
    theirs, names, targets = huggingface.weight_names(model), {}, set()
    loras = adapters(model.family)
    for layer, lora in loras.items():
        parts = zip(theirs[f"{layer}.weight"], lora.adapted, strict=True)
        modules = [part.removesuffix(".weight") for part, adapted in parts if adapted]
        targets |= {module.rpartition(".")[2] for module in modules}
        for factor, their_name in (("down", "lora_A"), ("up", "lora_B")):
            stacked = tuple(f"base_model.model.{module}.{their_name}.weight" for module in modules)
            names[f"{layer}.lora.{factor}"] = stacked
    write_files(folder, huggingface.text_files(model))

    base = model.without_adapters()
    if origin := _on_the_hub(base):
        name, revision = origin.repo_id, origin.commit
    else:
        # Without the dot, transformers would look for a folder that has moved on the hub.
        name, revision = f"{'' if destination.is_absolute() else './'}{destination / BASE}", None
        (folder / BASE).mkdir()
        huggingface.write(base, folder / BASE)
        log.info(f"the weights that it adapts were not found on the hub, so they go to {name}")
    config = {
        **{"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "inference_mode": True},
        **{"base_model_name_or_path": name, "revision": revision},
        **{"r": ours.lora_rank, "lora_alpha": lora_alpha(ours), "target_modules": sorted(targets)},
    }
    write_files(folder, {ADAPTER_CONFIG: as_json(config)})
    weights = model.stored.starting(*(f"model/{name}" for name in names))
    part_sizes = part_sizes_in({f"{layer}.lora": lora for layer, lora in loras.items()})
    factors = unstack_weights(weights, names, part_sizes)
    huggingface.write_safetensors(folder / ADAPTER_WEIGHTS[0], factors)


def _on_the_hub(base: Model) -> HubRepository | None:
    """Return the commit that the run's --finetune-from-model now means, if that is `base`.

    A folder is never named: it may change, and its path means nothing on another machine.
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
        check_same_model(_layers_of(published.config), _layers_of(base.config), name, "")
    except UserError as error:
        log.info(str(error).partition("\n")[0])
        return None
    return repository if _are_the_same(published.weights, base.stored) else None


def _layers_of(config: Config) -> ModelConfig:
    """Return the model without the rules of its search, which the adapter brings itself."""
    details = Pretrained.parse(config.model.pretrained or "")
    details = replace(details, early_stopping="", forces_end=False, banned=[], renormalizes=False)
    return replace(config.model, pretrained=details.to_json())


def _are_the_same(published: TensorSource, stored: TensorSource) -> bool:
    """Compare in the precision of `stored`, which --frozen-bf16 has lowered."""
    shapes = [{key: spec.shape for key, spec in s.specs.items()} for s in (published, stored)]
    return shapes[0] == shapes[1] and all(
        torch.equal(theirs.to(ours.dtype), ours)
        for key in stored.specs
        for theirs, ours in zip(published.pieces(key), stored.pieces(key), strict=True)
    )
