"""Reading the rows of a run's metrics.jsonl."""

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.data.text import refuse_unreadable

log = logging.getLogger(__name__)

Row = dict[str, Any]

_NOT_SCORES = {"event", "subset", "epoch", "num_updates", "wall", "wps", "ups", "wpb", "bsz"}


@dataclass(frozen=True)
class MetricsLog:
    """The rows of a run in the order of their updates."""

    rows: list[Row] = field(default_factory=list)

    def until(self, update: int) -> "MetricsLog":
        """Return the log as it was when `update` had been made."""
        return MetricsLog([row for row in self.rows if row["num_updates"] <= update])

    def training(self) -> list[Row]:
        """Return the rows of the log intervals, or those of the epochs if they are more."""
        intervals = [row for row in self.rows if row["event"] == "train_inner"]
        epochs = [row for row in self.rows if row["event"] == "train"]
        return max(intervals, epochs, key=len)

    def validations(self, only_subset: str) -> dict[str, list[Row]]:
        """Return each validation set's rows. Those of a single set go under `only_subset`."""
        by_subset: dict[str, list[Row]] = {}
        for row in self.rows:
            if row["event"] == "valid":
                by_subset.setdefault(str(row.get("subset", only_subset)), []).append(row)
        return by_subset


def read_metrics_log(path: Path) -> MetricsLog:
    """Read metrics.jsonl. Where a resumed run went back, its rows replace the earlier ones."""
    rows: list[Row] = []
    damaged = []
    with refuse_unreadable(path), path.open(encoding="utf-8", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if row := _parse_row(line):
                while rows and rows[-1]["num_updates"] > row["num_updates"]:
                    rows.pop()
                rows.append(row)
            elif line.strip() and line.endswith("\n"):  # The last may be half written.
                damaged.append(number)
    if damaged:
        log.warning(
            f"{path} has {len(damaged)} damaged line(s), first line {damaged[0]}. "
            "The report leaves them out."
        )
    return MetricsLog(rows)


def scores_in(row: Row) -> dict[str, float]:
    """Return the losses and the metrics of a validation's row."""
    names = (name for name in row if name not in _NOT_SCORES and not name.startswith("best_"))
    return {name: as_number(row[name]) for name in names}


def as_number(value: Any) -> float:
    """Return a logged value, with NaN for the null that stands for NaN or infinity."""
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _parse_row(line: str) -> Row | None:
    """Return a line's row, or None if it holds none."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and "event" in row and isinstance(row.get("num_updates"), int)
    return row if is_row else None
