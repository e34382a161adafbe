"""The facts that a report gives of each run or model."""

import math
from dataclasses import dataclass, replace

from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.run_report import model_facts
from pipetrain.run_report.metrics_log import as_number, scores_in
from pipetrain.run_report.subjects import Subject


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


def summarize(subject: Subject, label: str) -> Summary:
    """Gather the facts of a run or a model."""
    model, file = subject.model, subject.file
    updates, epoch, wall_seconds = _position(subject)
    return Summary(
        name=subject.name,
        label=label,
        languages=model_facts.directions(subject),
        multilingual=bool(model and model.tokenizer and model.tokenizer.is_multilingual),
        architecture=model_facts.describe_architecture(subject.config.model),
        parameters=model_facts.count_parameters(subject),
        vocabulary=model_facts.count_tokens(subject),
        origin=model_facts.describe_origin(subject),
        checkpoint=str(file) if file else None,
        checkpoint_bytes=file.stat().st_size if file else None,
        checkpoint_update=model.progress.num_updates if model and file else None,
        updates=updates,
        epoch=epoch,
        wall_seconds=wall_seconds,
        best=_best_score(subject),
        validation=_validation(subject),
    )


def _position(subject: Subject) -> tuple[int | None, int | None, float | None]:
    """Return the updates, the epoch and the seconds that the run has come to."""
    if subject.is_huggingface:
        return None, None, None
    progress = subject.latest.progress if subject.latest else None
    row = subject.metrics_log.rows[-1] if subject.metrics_log.rows else None
    if row and (not progress or row["num_updates"] >= progress.num_updates):
        seconds = as_number(row.get("wall"))
        return row["num_updates"], row.get("epoch"), seconds if seconds > 0 else None
    if not progress:
        return 0, None, None
    # A checkpoint from the end of an epoch points at the start of the next.
    epoch = progress.epoch if progress.batches_done else max(1, progress.epoch - 1)
    return progress.num_updates, epoch, progress.wall_seconds or None


def _best_score(subject: Subject) -> BestScore | None:
    """Return the run's best score. A mean of checkpoints has earned none."""
    if not subject.latest or subject.latest.progress.averaged:
        return None
    progress = subject.latest.progress
    if progress.best is None or not math.isfinite(progress.best):
        return None
    metric = progress.best_metric or subject.config.checkpoint.best_checkpoint_metric
    return BestScore(None if subject.is_fairseq else metric, progress.best, progress.best_update)


def _validation(subject: Subject) -> list[ValidationScores]:
    """Return the scores in the checkpoint. Without any there, take them from the run's log."""
    if subject.model:
        progress = subject.model.progress
        if progress.averaged:
            return []
        if progress.last_validation:
            return progress.last_validation
        subject = replace(subject, metrics_log=subject.metrics_log.until(progress.num_updates))
    return [
        ValidationScores(subset, rows[-1]["num_updates"], 0, scores_in(rows[-1]), {})
        for subset, rows in subject.validations().items()
    ]
