"""The facts that a report gives of each run or model."""

import math
from dataclasses import dataclass, replace

from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.run_report import model_facts
from pipetrain.run_report.history import as_number, scores_in
from pipetrain.run_report.sources import Source


@dataclass(frozen=True)
class BestScore:
    """The score by which the run chose its best checkpoint."""

    metric: str | None
    score: float
    update: int | None


@dataclass(frozen=True)
class Summary:
    """One run or model, under the names that --json prints. What is not recorded is None."""

    name: str
    label: str
    """The shortest end of its path that tells it from the report's others."""
    languages: list[Direction]
    multilingual: bool
    """Whether -s and -t choose its languages, by its tokens or through a prompt."""
    architecture: str
    parameters: int | None
    vocabulary: tuple[int, int] | None
    origin: str
    checkpoint: str | None
    checkpoint_bytes: int | None
    checkpoint_update: int | None
    updates: int | None
    epoch: int | None
    wall_seconds: float | None
    best: BestScore | None
    validation: list[ValidationScores]
    """Each set's latest scores up to `checkpoint_update`. `sentences` is 0 if it is unknown."""


def summarize(source: Source, label: str) -> Summary:
    """Gather the facts of a run or a model."""
    model, file = source.model, source.file
    updates, epoch, wall_seconds = _position(source)
    return Summary(
        name=source.name,
        label=label,
        languages=model_facts.directions(source),
        multilingual=bool(model and model.tokenizer and model.tokenizer.is_multilingual),
        architecture=model_facts.describe_architecture(source.config.model),
        parameters=model_facts.count_parameters(source),
        vocabulary=model_facts.count_tokens(source),
        origin=model_facts.describe_origin(source),
        checkpoint=str(file) if file else None,
        checkpoint_bytes=file.stat().st_size if file else None,
        checkpoint_update=model.progress.num_updates if model and file else None,
        updates=updates,
        epoch=epoch,
        wall_seconds=wall_seconds,
        best=_best_score(source),
        validation=_validation(source),
    )


def _position(source: Source) -> tuple[int | None, int | None, float | None]:
    """Return the updates, the epoch and the seconds that the run has come to."""
    if source.is_huggingface:
        return None, None, None
    progress = source.latest.progress if source.latest else None
    row = source.history.rows[-1] if source.history.rows else None
    if row and (not progress or row["num_updates"] >= progress.num_updates):
        seconds = as_number(row.get("wall"))
        return row["num_updates"], row.get("epoch"), seconds if seconds > 0 else None
    if not progress:
        return 0, None, None
    # A checkpoint from the end of an epoch points at the start of the next.
    epoch = progress.epoch if progress.batches_done else max(1, progress.epoch - 1)
    return progress.num_updates, epoch, progress.wall_seconds or None


def _best_score(source: Source) -> BestScore | None:
    """Return the run's best score. A mean of checkpoints has earned none."""
    if not source.latest or source.latest.progress.averaged:
        return None
    progress = source.latest.progress
    if progress.best is None or not math.isfinite(progress.best):
        return None
    metric = progress.best_metric or source.config.checkpoint.best_checkpoint_metric
    return BestScore(None if source.is_fairseq else metric, progress.best, progress.best_update)


def _validation(source: Source) -> list[ValidationScores]:
    """Return the scores in the checkpoint. Without any there, take them from the run's log."""
    if source.model:
        progress = source.model.progress
        if progress.averaged:
            return []
        if progress.last_validation:
            return progress.last_validation
        source = replace(source, history=source.history.until(progress.num_updates))
    return [
        ValidationScores(subset, rows[-1]["num_updates"], 0, scores_in(rows[-1]), {})
        for subset, rows in source.validations().items()
    ]
