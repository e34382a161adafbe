"""Ties the embeddings of tokens that differ only in case, such as `▁Hund`, `▁HUND` and `▁hund`.

A twin in capitals is its ordinary token plus one vector, the same for all tokens. So a model can
read and write a word in capitals that it has never seen so. Other twins may be different words, as
`Essen` and `essen` are, and keep an eighth of their columns to themselves.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from pipetrain.data.augmenting.case import is_in_capitals, without_case
from pipetrain.models.task import Task
from pipetrain.models.tuning import TABLE_BLOCKS
from pipetrain.runtime.optimizer import RowOffset, RowRules, RowTie

_OWN_COLUMNS = 1 / 8


def tied_twins(task: Task) -> dict[str, RowRules]:
    """Return the ties of each table of tokens, by the name of its weight."""
    if not task.family.can_be_tuned:
        return {}
    outline, rules = task.family.outline(), {}
    source, target = task.tokenizer.token_lists()
    for table, tokens in zip(TABLE_BLOCKS, (source, target, target), strict=True):
        if spec := outline.get(name := f"{table}.weight"):
            rules[name] = twin_rules(tokens, set(task.tokenizer.fixed_tokens), spec.shape[1])
    return rules


def twin_rules(tokens: Sequence[str | None], fixed: Collection[str], width: int) -> RowRules:
    """Return the ties for a table that is `width` wide. The `fixed` tokens get none.

    A vocabulary lists common tokens first, so the first of some twins is the ordinary one.
    """
    twins: dict[str, list[int]] = defaultdict(list)
    capitals: dict[str, int] = {}
    for row, token in enumerate(tokens):
        if not token or token in fixed or (token.startswith("<") and token.endswith(">")):
            continue
        key = without_case(token)
        # A second twin, as İN beside IN, must stay distinct.
        if is_in_capitals(token) and key in twins and key not in capitals:
            capitals[key] = row
        else:
            twins[key].append(row)

    by_size = defaultdict(list)
    for rows in twins.values():
        by_size[len(rows)].append(rows)
    shared = slice(math.ceil(width * _OWN_COLUMNS), None)
    ties = [RowTie(np.array(groups), shared) for size, groups in by_size.items() if size > 1]
    offset = RowOffset(np.array([*capitals.values()]), np.array([twins[k][0] for k in capitals]))
    return RowRules(ties=ties, offset=offset if capitals else None)
