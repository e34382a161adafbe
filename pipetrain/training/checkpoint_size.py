"""Predicts the size of a run's checkpoints from the shapes of its tensors."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

import torch

from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import spec_entry
from pipetrain.interop.huggingface.repository import is_huggingface, open_repository
from pipetrain.loading.models import open_model
from pipetrain.models.task import Task
from pipetrain.optimizers import make_optimizer
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.building import build_meta_modules, build_modules
from pipetrain.runtime.optimizer import WeightRole, weight_roles
from pipetrain.runtime.tensors import TensorSpec
from pipetrain.runtime.weights import Inventory, Weights

_PROGRESS_BYTES = 1500  # What a run adds to an empty `Progress`: sums, scores and checksums.


class CheckpointSize(NamedTuple):
    """The bytes of a checkpoint's parts."""

    model: int
    """The weights with their moving averages, the tokenizer and the settings."""
    optimizer: int
    frozen: int
    """The weights that are in a file of their own until the run ends."""

    @property
    def saved(self) -> int:
        """The size of a checkpoint during the run."""
        return self.model + self.optimizer


def predict_checkpoint_size(
    task: Task, place: Place, base: str | None, other_bytes: int = 0
) -> CheckpointSize:
    """Size the checkpoints of a run that starts from `base`. Each also holds `other_bytes`."""
    config, inventory = task.config, _inventory(task, place)
    model = inventory.model | _as_stored(inventory.quantized, base)
    apart = inventory.frozen if config.model.freeze or config.model.lora_rank else []
    frozen = {key: model.pop(key) for key in apart}
    state = {} if config.checkpoint.no_save_optimizer_state else inventory.optimizer_state
    # The header holds JSON as a string. It also lists the frozen weights that are left out.
    header = len(json.dumps(json.dumps([asdict(config), asdict(Progress())]))) + _PROGRESS_BYTES
    header += _header_bytes(frozen)
    return CheckpointSize(
        _file_bytes(model) + header + other_bytes, _file_bytes(state), _file_bytes(frozen)
    )


def _inventory(task: Task, place: Place) -> Inventory:
    """List the tensors of the unsplit model. Only a user's own model takes memory for that."""
    blocks = task.blocks()
    if task.family.can_start_empty:
        modules = build_meta_modules(blocks)
    else:
        modules = build_modules(blocks, task.config.common.seed, "cpu")
    roles: dict[torch.Tensor, WeightRole] = {}
    for block in blocks:
        roles |= weight_roles(block, modules[block.name], is_last=block is blocks[-1])
    plan = make_plan(blocks, [len(blocks)], [place])
    return Weights(modules, plan, 0, make_optimizer(task.config.optimization), roles).inventory()


def _as_stored(quantized: Mapping[str, TensorSpec], base: str | None) -> dict[str, TensorSpec]:
    """Return quantised matrices as a checkpoint has them: unrounded, in the base model's type."""
    if not (quantized and base):
        return dict(quantized)
    if is_huggingface(base):  # Its weights may not have been fetched yet.
        settings = open_repository(base).read_json("config.json") or {}
        if settings.get("dtype", settings.get("torch_dtype")) in ("bfloat16", "float16"):
            return {key: spec._replace(dtype=torch.bfloat16) for key, spec in quantized.items()}
        return dict(quantized)
    stored = open_model(base).tensors.specs
    return {
        key: spec._replace(dtype=stored.get(key, spec).dtype) for key, spec in quantized.items()
    }


def _file_bytes(specs: Mapping[str, TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs.values()) + _header_bytes(specs)


def _header_bytes(specs: Mapping[str, TensorSpec]) -> int:
    """Return the bytes in which a header gives these tensors' shapes, places and checksums."""
    offsets = [sum(spec.nbytes for spec in specs.values())] * 2
    entries = {key: spec_entry(spec) | {"data_offsets": offsets} for key, spec in specs.items()}
    checksums = json.dumps(dict.fromkeys(specs, "0" * 8))
    return len(json.dumps([entries, checksums])) if specs else 0
