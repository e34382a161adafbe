"""All that a run must remember, beside its tensors, to go on as if it had never stopped."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipetrain.planning.choice import SplitChoice


@dataclass
class Meter:
    """Sums over some updates or validation batches."""

    steps: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    """The objective's metrics, in nats."""
    tokens: int = 0
    sentences: int = 0
    gnorm: float = 0.0
    seconds: float = 0.0

    def add(self, other: "Meter") -> None:
        for name, value in vars(other).items():
            if name != "sums":
                setattr(self, name, getattr(self, name) + value)
        for name, nats in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + nats

    def summary(self, per_pair: Collection[str] = ()) -> dict[str, float]:
        """Return the averages in fairseq's units, in which losses are bits per target token.

        The sums that `per_pair` names become plain means over the sentences.
        """
        bits = {name: nats / self.tokens / math.log(2) for name, nats in self.sums.items()}
        return {
            **bits,
            **{name: self.sums[name] / self.sentences for name in per_pair},
            "ppl": 2 ** bits["nll_loss"] if bits["nll_loss"] < 1000 else math.inf,
            "wps": self.tokens / self.seconds,
            "ups": self.steps / self.seconds,
            "wpb": self.tokens / self.steps,
            "bsz": self.sentences / self.steps,
        }


@dataclass
class ValidationScores:
    """What one validation measured on one set."""

    subset: str
    update: int
    sentences: int
    scores: dict[str, float]
    """The losses and the metrics, under their names in metrics.jsonl."""
    signatures: dict[str, str]
    """How each metric was computed, by the same names. A scorer's command is not kept."""


@dataclass
class Progress:
    """A run's position, best score and identity. Checkpoints store it under these field names."""

    num_updates: int = 0
    optimizer_steps: int = 0
    """The optimiser's steps: fewer than `num_updates` if its state was lost or reset."""
    schedule_start: int = 0
    """The update from which the learning-rate schedule counts."""
    planned_updates: int = 0
    """How many updates --max-epoch comes to, for a schedule that ends with the run."""
    planned_for: str = ""
    """The limit, the batches and the text from which `planned_updates` was worked out."""
    plateau_best: float | None = None
    plateau_epochs: int = 0
    """The epochs since reduce_lr_on_plateau last saw a gain or lowered the rate."""
    plateau_factor: float = 1.0
    """The share of --lr that reduce_lr_on_plateau has left."""
    epoch: int = 1
    batches_done: int = 0
    batches_per_epoch: int = 0
    settled: bool = True
    """False from an update until the validation and the saving that follow it are done."""
    loss_scale: float | None = None
    updates_at_scale: int = 0
    best: float | None = None
    """The best validation score so far."""
    loss_at_best: float | None = None
    """The best model's loss, which decides between models of equal score."""
    best_update: int | None = None
    best_metric: str = ""
    validations_since_best: int = 0
    last_validation: list[ValidationScores] = field(default_factory=list)
    """The latest scores of each set. They are these weights' own if their update is the last."""
    interval: Meter = field(default_factory=Meter)
    """The sums since the last `train_inner` row."""
    whole_epoch: Meter = field(default_factory=Meter)
    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    metrics_bytes: int = 0
    """The length of metrics.jsonl. What follows it is repeated by a resumed run, and so cut."""
    origin: str = ""
    """The --restore-file and --reset-* that have been applied, and that a restart must skip."""
    split: SplitChoice | None = None
    run: str = ""
    """An id that all checkpoints of one run share. Empty if unknown."""
    base: list[str] = field(default_factory=list)
    """The --finetune-from-model that the run started from, as typed and as an absolute path."""
    lineage: dict[str, Any] = field(default_factory=dict)
    """The bases and teachers with their licences, as a `Lineage`, for the model card."""
    new_tokens: dict[str, list[int]] = field(default_factory=dict)
    """The ids that this run has added to a table of large numbers, by the table's block."""
    new_token_rates: dict[str, float] = field(default_factory=dict)
    """The factor on the learning rate of those rows, for each table."""
    ties_twins: bool = False
    """Whether tokens that differ only in case share most of their embeddings."""
    data_path: str = ""
    """DATA, as an absolute path."""
    train_checksum: str = ""
    valid_checksum: str = ""
    """The checksum of the ids on which `best` was scored."""
    ranking: list[str] = field(default_factory=list)
    """The files that --keep-best-checkpoints has had saved, best first."""
    averaged: int = 0
    """The number of checkpoints that this is the mean of, or 0."""

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Progress":
        """Rebuild what `dataclasses.asdict` gave."""
        nested: dict[str, Any] = {
            name: Meter(**stored[name]) for name in ("interval", "whole_epoch")
        }
        nested["split"] = stored["split"] and SplitChoice(**stored["split"])
        nested["last_validation"] = [
            ValidationScores(**scores) for scores in stored.get("last_validation", ())
        ]
        return Progress(**{**stored, **nested})
