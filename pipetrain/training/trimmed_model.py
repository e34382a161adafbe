"""Carries a trimmed vocabulary's numbering over to a model's weights and settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.models.token_tables import select_rows
from pipetrain.models.tuning import TrainedRows
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config


class KeptRows:
    """The row of the untrimmed model that each row of the trimmed one was."""

    def __init__(self, untrimmed: Tokenizer, trimmed: Tokenizer) -> None:
        source, target = map(_old_rows, untrimmed.token_lists(), trimmed.token_lists())
        self._tables = {"source_embedding": source, "target_embedding": target, "output": target}

    def select_weights(self, weights: TensorSource) -> TensorSource:
        """Return the weights with only the kept rows of each table, and of the output's bias."""
        keys = {f"model/{table}.weight": rows for table, rows in self._tables.items()}
        for key, rows in (keys | {"model/output.bias": self._tables["output"]}).items():
            if key in weights.specs:
                weights = select_rows(weights, key, rows)
        return weights

    def renumber_rows(self, rows: TrainedRows) -> TrainedRows:
        """Return those of each table's rows that are kept, under their new ids."""
        kept = {table: tuple(self._new_ids(table, ids)) for table, ids in rows.items()}
        return {table: ids for table, ids in kept.items() if ids}

    def renumber_config(self, config: Config) -> Config:
        """Return the config with the new ids of the tokens that it names."""
        details = config.model.origin.huggingface
        assert details
        fixed_row = [*self._new_ids("target_embedding", [details.fixed_row]), -1][0]
        banned = self._new_ids("output", details.banned)
        details = replace(details, fixed_row=fixed_row, banned=banned)
        return replace(config, model=replace(config.model, pretrained=details.to_json()))

    def _new_ids(self, table: str, old_ids: Iterable[int]) -> list[int]:
        wanted = set(old_ids)
        return [new for new, old in enumerate(self._tables[table]) if old in wanted]


def _old_rows(before: Sequence[str | None], after: Sequence[str | None]) -> list[int]:
    """Return where each token of `after` stood in `before`. A row without a token stays put."""
    rows = {token: row for row, token in enumerate(before)}
    old = [row if token is None else rows[token] for row, token in enumerate(after)]
    assert old == sorted(old), "trimming keeps the order of the tokens"
    return old
