"""The weights that a fine-tuning run starts from."""

from dataclasses import replace

from pipetrain.checkpoints.fit import TUNING_KEYS
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.models.adapting import merged, with_new_adapters, with_new_rows
from pipetrain.runtime.tensors import TensorSource
from pipetrain.task import Task


def first_weights(base: Checkpoint, task: Task) -> TensorSource:
    """Return the base model's weights, with the adapters and the new tokens of this run."""
    family = task.family
    if not family.is_builtin:
        return base.tensors
    weights, before = base.weights, replace(family, config=base.config.model)
    if any(
        getattr(before.config, k) != getattr(family.config, k) for k in TUNING_KEYS - {"freeze"}
    ):
        weights = with_new_adapters(merged(weights, before), family)
    return with_new_rows(weights, family.outline())
