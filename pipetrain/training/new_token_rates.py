"""How fast the rows of new tokens learn.

Adam moves each number by about the rate, whatever its size. T5's embeddings are some 400 times as
large as usual ones, so a new row would stay as it was drawn. Its rate therefore follows its table.
"""

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.models.task import Task
from pipetrain.models.token_tables import sample_rows
from pipetrain.runtime.optimizer import FastRows, RowRules
from pipetrain.training.initial_weights import new_ids
from pipetrain.training.trimmed_model import KeptRows

_USUAL_DEVIATION = 0.05  # About that of a table which is 512 wide, when it is first drawn.
_LARGE_DEVIATION = 2.0  # Only T5's kind of table is past this. In others, the plain rate serves.


def new_tokens_and_rates(
    base: Checkpoint, task: Task
) -> tuple[dict[str, list[int]], dict[str, float]]:
    """Return the ids that a run adds to each large table of `base`, and their rate's factor."""
    if not task.family.can_be_tuned:
        return {}, {}
    added = new_ids(base, Task(task.config, task.untrimmed or task.tokenizer))
    rows = {table: tuple(ids) for table, ids in added.items() if ids}
    if task.untrimmed:
        rows = dict(KeptRows(task.untrimmed, task.tokenizer).renumber_rows(rows))
    rates = {}
    for table in rows:
        deviation = sample_rows(base.weights, f"model/{table}.weight").std(0).mean().item()
        if deviation > _LARGE_DEVIATION:
            rates[table] = float(f"{deviation / _USUAL_DEVIATION:.2g}")
    return {table: list(rows[table]) for table in rates}, rates


def fast_rows(task: Task, progress: Progress) -> dict[str, RowRules]:
    """Return the new tokens' rows by the weight that trains them: their table, or one beside it."""
    result = {}
    for table, ids in progress.new_tokens.items():
        factor, new = progress.new_token_rates[table], set(ids)
        if table in task.trained_rows:
            rows = [row for row, token in enumerate(task.trained_rows[table]) if token in new]
            if rows:
                result[f"{table}.new_rows.weight"] = RowRules(FastRows(rows, factor))
        else:
            result[f"{table}.weight"] = RowRules(FastRows(ids, factor))
    return result
