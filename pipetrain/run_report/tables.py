"""The report's tables, with a column for each run. The text and the page show the same ones."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.planning.costs import format_bytes
from pipetrain.run_report.settings import Differences
from pipetrain.run_report.summary import Summary
from pipetrain.schema import KEYS
from pipetrain.schema.metrics import LOSSES, format_score, metric_title, sort_metrics
from pipetrain.schema.paths import is_hidden, map_text

_UNKNOWN = "-"


@dataclass(frozen=True)
class Table:
    """Rows of text under a title. Each row has a name, and then a cell for each run."""

    title: str
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    is_detail: bool = False
    """False for the overview, which opens the report."""


def overview_table(summaries: Sequence[Summary]) -> Table:
    """Return what each model is, and how far its run has come."""
    facts: dict[str, Callable[[Summary], str | None]] = {
        "languages": _languages,
        "architecture": lambda summary: summary.architecture,
        "parameters": lambda summary: _count(summary.parameters),
        "vocabulary": _vocabulary,
        "origin": lambda summary: summary.origin,
        "updates": lambda summary: _count(summary.updates),
        "epochs": lambda summary: _count(summary.epoch),
        "time": lambda summary: _duration(summary.wall_seconds),
        "best": _best,
        "checkpoint": _checkpoint,
    }
    rows = [_row(name, list(map(describe, summaries))) for name, describe in facts.items()]
    return Table("Overview", list(filter(None, rows)))


def score_tables(summaries: Sequence[Summary]) -> list[Table]:
    """Return a table of scores for each validation set."""
    by_subset = [{each.subset: each for each in summary.validation} for summary in summaries]
    tables = []
    for subset in dict.fromkeys(subset for sets in by_subset for subset in sets):
        columns = [sets.get(subset) for sets in by_subset]
        metrics = sort_metrics(name for column in columns if column for name in column.scores)
        rows = [
            _row(metric_title(metric), [_score(column, metric) for column in columns])
            for metric in metrics
        ]
        rows.append(_row("at update", [_count(c.update) if c else None for c in columns]))
        notes = _signature_notes(columns, metrics)
        scored = [summary for summary, column in zip(summaries, columns, strict=True) if column]
        vocabularies = {summary.vocabulary[1] for summary in scored if summary.vocabulary}
        if len({tuple(summary.languages) for summary in scored}) > 1:
            notes.append("The languages differ, so these are scores on different texts.")
        elif len(vocabularies) > 1 and set(LOSSES) & set(metrics):
            notes.append("The vocabularies differ, so losses per token cannot be compared.")
        tables.append(Table(f"Scores on {subset}", rows, notes, is_detail=True))
    return tables


def settings_table(differences: Differences, count: int) -> Table:
    """Return the settings in which `count` runs differ, each under its flag if it has one."""
    rows = [
        _row(
            next((flag for flag in KEYS[name].flags if flag.startswith("--")), name),
            [_setting(values[index]) if index in values else None for index in range(count)],
        )
        for name, values in differences.items()
    ]
    return Table("Settings that differ", rows, [] if rows else ["None."], is_detail=True)


def _row(name: str, cells: Sequence[str | None]) -> list[str]:
    """Return a row with a dash for each unknown cell, or nothing if all are unknown."""
    return [name, *(cell or _UNKNOWN for cell in cells)] if any(cells) else []


def _signature_notes(columns: Sequence[ValidationScores | None], metrics: list[str]) -> list[str]:
    """Say how one model's metrics were computed, or which were not computed alike for several."""
    notes = []
    for metric in metrics:
        signatures = [c.signatures[metric] for c in columns if c and metric in c.signatures]
        distinct = list(dict.fromkeys(signatures))
        if len(distinct) > 1:
            notes.append(f"{metric_title(metric)} was computed differently: {', '.join(distinct)}")
        elif distinct and len(columns) == 1:
            notes.append(f"{metric_title(metric)}: {distinct[0]}")
    return notes


def _score(column: ValidationScores | None, metric: str) -> str | None:
    if not column or metric not in column.scores:
        return None
    return format_score(metric, column.scores[metric])


def _languages(summary: Summary) -> str:
    if summary.languages:
        return ", ".join(f"{source} → {target}" for source, target in summary.languages)
    return "chosen with -s and -t" if summary.multilingual else "not recorded"


def _vocabulary(summary: Summary) -> str | None:
    if not summary.vocabulary:
        return None
    source, target = summary.vocabulary
    return f"{source:,}" if source == target else f"{source:,} → {target:,}"


def _best(summary: Summary) -> str | None:
    if not (best := summary.best):
        return None
    text = f"{metric_title(best.metric or 'score')} {format_score(best.metric, best.score)}"
    return text if best.update is None else f"{text} at update {best.update:,}"


def _checkpoint(summary: Summary) -> str | None:
    if not summary.checkpoint:
        return "none saved" if summary.parameters is None else None
    return f"{Path(summary.checkpoint).stem}, {format_bytes(summary.checkpoint_bytes or 0)}"


def _count(number: int | None) -> str | None:
    return None if number is None else f"{number:,}"


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _setting(value: Any) -> str:
    """Return a value much as its flag takes it."""
    # The end of a stand-in's hash shows which runs have the same value.
    value = map_text(lambda text: f"(hidden {text[-5:-1]})" if is_hidden(text) else text, value)
    if value is None:
        return "not set"
    if isinstance(value, list):
        return ",".join(map(_setting, value))
    if isinstance(value, str) and value and value == value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)
