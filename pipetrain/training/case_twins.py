"""Ties the embeddings of tokens that differ only in case, such as `▁Hund`, `▁HUND` and `▁hund`.

Twins share all but an eighth of their columns, and tokens in capitals share that eighth with each
other. So a model can read and write a word in capitals that it has seen only in ordinary case.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from pipetrain.data.augmenting.case import without_case
from pipetrain.models.task import Task
from pipetrain.models.tuning import TABLE_BLOCKS
from pipetrain.runtime.optimizer import RowRules, RowTie

_CASE_COLUMNS = 1 / 8


def tied_twins(task: Task) -> dict[str, RowRules]:
    """Return the ties of each table of tokens, by the name of its weight."""
    if not task.family.can_be_tuned:
        return {}
    outline, rules = task.family.outline(), {}
    source, target = task.tokenizer.token_lists()
    for table, tokens in zip(TABLE_BLOCKS, (source, target, target), strict=True):
        if spec := outline.get(name := f"{table}.weight"):
            ties = twin_ties(tokens, task.tokenizer.fixed_tokens, spec.shape[1])
            rules[name] = RowRules(ties=ties)
    return rules


def twin_ties(tokens: Sequence[str | None], fixed: Collection[str], width: int) -> list[RowTie]:
    """Return the ties for a table that is `width` wide. The `fixed` tokens get none."""
    twins: dict[str, list[int]] = defaultdict(list)
    capitals: dict[str, int] = {}
    fixed = set(fixed)
    for row, token in enumerate(tokens):
        if not token or token in fixed or (token.startswith("<") and token.endswith(">")):
            continue
        twins[key := without_case(token)].append(row)
        if token.isupper() and sum(map(str.isalpha, token)) > 1:
            capitals.setdefault(key, row)  # A second one, as İN beside IN, must stay distinct.

    by_size = defaultdict(list)
    for rows in twins.values():
        by_size[len(rows)].append(rows)
    case = math.ceil(width * _CASE_COLUMNS)
    ties = [RowTie(np.array(rows), slice(case, None)) for n, rows in by_size.items() if n > 1]
    if twinned := [row for key, row in capitals.items() if len(twins[key]) > 1]:
        ties.append(RowTie(np.array([twinned]), slice(case)))
    return ties
