"""The weights that a fine-tuning run starts from, and the rows that it trains for new tokens."""

from dataclasses import replace

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.tokenizers.hf_library import SOURCE, TARGET
from pipetrain.models.subword_rows import average_biases, compose_rows, replaced_pieces
from pipetrain.models.task import Task
from pipetrain.models.token_tables import add_token_rows, resize_table
from pipetrain.models.tuned_weights import (
    add_adapters,
    add_trained_rows,
    merge_adapters,
    merge_trained_rows,
    stored_new_rows,
)
from pipetrain.models.tuning import TrainedRows, adapter_settings, frozen_tables
from pipetrain.runtime.tensors import TensorSource
from pipetrain.training.trimmed_model import KeptRows


def initial_weights(base: Checkpoint, task: Task) -> TensorSource:
    """Return the base model's weights, with the adapters and the new tokens of this run."""
    family = task.family
    if not family.can_be_tuned:
        return base.tensors
    if task.untrimmed:
        weights = initial_weights(base, Task(task.config, task.untrimmed))
        weights = KeptRows(task.untrimmed, task.tokenizer).select_weights(weights)
        return add_trained_rows(weights, task.trained_rows)
    if _keeps_adapters(base, task):
        weights = merge_trained_rows(base.weights)
    else:
        before = replace(family, config=base.config.model)
        weights = add_adapters(merge_adapters(base.weights, before), family)
    outline = family.outline()
    for table, ids in new_ids(base, task).items():
        key, size = f"model/{table}.weight", outline[f"{table}.weight"].shape[0]
        weights = add_token_rows(weights, key, size, ids, family.seed)
        side = SOURCE if table == "source_embedding" else TARGET
        weights = compose_rows(weights, key, replaced_pieces(task.tokenizer, side, ids))
    if bias := outline.get("output.bias"):
        weights = resize_table(weights, "model/output.bias", bias.size)
        targets = task.tokenizer.new_ids(base.tokenizer)[TARGET] if base.tokenizer else []
        pieces = replaced_pieces(task.tokenizer, TARGET, targets)
        weights = average_biases(weights, "model/output.bias", pieces)
    return add_trained_rows(weights, task.trained_rows)


def trained_rows(start: Checkpoint, task: Task, is_new_run: bool) -> TrainedRows:
    """Return the rows that are trained although their table is frozen: those of new tokens.

    A resumed run keeps the rows of its checkpoint. So does a run that trains its adapters further.
    """
    if not task.family.can_be_tuned:
        return {}
    if not is_new_run:
        return stored_new_rows(start.weights)
    if task.untrimmed:
        before = trained_rows(start, Task(task.config, task.untrimmed), is_new_run)
        return KeptRows(task.untrimmed, task.tokenizer).renumber_rows(before)
    earlier = stored_new_rows(start.weights) if _keeps_adapters(start, task) else {}
    frozen, rows = frozen_tables(task.family), {}
    for table, ids in new_ids(start, task).items():
        if table in frozen and (ids or table in earlier):
            rows[table] = tuple(sorted({*ids, *earlier.get(table, ())}))
    return rows


def _keeps_adapters(base: Checkpoint, task: Task) -> bool:
    """Return whether this run trains the base model's own LoRA adapters further."""
    before, now = base.config.model, task.config.model
    return bool(now.lora_rank) and adapter_settings(before) == adapter_settings(now)


def new_ids(base: Checkpoint, task: Task) -> dict[str, list[int]]:
    """Return the new tokens of each table. A tied table goes by the first block that has it."""
    source, target = task.tokenizer.new_ids(base.tokenizer) if base.tokenizer else ([], [])
    outline = task.family.outline()
    if "target_embedding.weight" not in outline:
        source = sorted({*source, *target})
    if not task.family.has_encoder:
        target = sorted({*source, *target})
    tables = {"source_embedding": source, "target_embedding": target, "output": target}
    return {table: ids for table, ids in tables.items() if f"{table}.weight" in outline}
