"""Declaring a setting once, for the config, the command line and the docs."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any


class Tag(enum.Flag):
    """A property that several keys share. `keys_with` finds the keys that have one."""

    NONE = 0

    # What a key controls.
    SEARCH = enum.auto()
    """The key tunes beam search, and fairseq takes it in --eval-bleu-args."""
    SAMPLING = enum.auto()
    OUTPUT_LENGTH = enum.auto()
    """The key is a term of the limit on a translation's length."""
    MAX_POSITIONS = enum.auto()
    DROPOUT = enum.auto()
    TUNING = enum.auto()
    """The key chooses which weights are trained, as freezing and LoRA do."""
    BATCHING = enum.auto()
    """The key decides how the training data is cut into batches."""
    PLACEMENT = enum.auto()
    """These keys say together where a run trains, so a resumed run takes all of them or none."""
    STOPPING = enum.auto()
    """The key is a limit that ends a run."""
    EMA = enum.auto()
    """The key has an effect only with --store-ema."""
    RESTORING = enum.auto()
    """The key names a checkpoint to restore, or the part of its state to forget."""
    LOG_DESTINATION = enum.auto()

    # What its value is.
    PATH = enum.auto()
    """The value holds paths: `~` is expanded, and a checkpoint stores no absolute one."""
    TOKENIZER_FILE = enum.auto()
    """The value names a file whose content a checkpoint stores."""
    MAY_BE_EMPTY = enum.auto()
    FROM_WEIGHTS = enum.auto()
    """Only a Hugging Face model's weights show the value, and --print-config does not read them."""
    SAME_WEIGHTS = enum.auto()
    """A model's weights mean the same whatever the value is."""
    COMMAND = enum.auto()
    """The value is a command to run, of which a checkpoint stores only a hash."""
    NOT_INHERITED = enum.auto()
    """The value belongs to one command or machine, and is never taken from a checkpoint."""

    # Which commands take it, beside train and plan.
    TEXT = enum.auto()
    """Every command that tokenises text takes the key."""
    PREPARE = enum.auto()
    INFERENCE = enum.auto()
    """Every command that runs a trained model takes the key."""
    BLEU = enum.auto()
    """Every command that scores a split with BLEU takes the key."""
    METRICS = enum.auto()
    """The key chooses metrics, and `evaluate` takes it."""
    TOLERATED = enum.auto()
    """A command with no use for the key accepts its flag all the same, as fairseq's do."""


def option(
    default: Any,
    help: str,
    tags: Tag = Tag.NONE,
    *,
    flags: Sequence[str] | None = None,
    kind: Any = None,
    choices: Sequence[str] = (),
    synonyms: Mapping[str, str] | None = None,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    optimizers: Sequence[str] = (),
    schedules: Sequence[str] = (),
) -> Any:
    """Declare a key as a dataclass field. By default, its flag is its name with dashes.

    A key that takes a word or a number is annotated `Any`: `choices` has the words and `kind` the
    other type. `synonyms` maps other spellings to values. The bounds of a list hold for each entry.
    A key that only some optimisers or rate schedules read names them.
    """
    metadata = {
        "help": help,
        "tags": tags,
        "flags": None if flags is None else tuple(flags),
        "kind": kind,
        "choices": tuple(choices),
        "synonyms": synonyms or {},
        "low": low,
        "above": above,
        "high": high,
        "optimizers": tuple(optimizers),
        "schedules": tuple(schedules),
    }
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
