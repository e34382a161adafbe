"""The validation sentences that a run's best model translates worst, as a file of the run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pipetrain.reporting.run_files import WORST_SENTENCES, run_file, write_run_file

KEPT_SENTENCES = 50


@dataclass(frozen=True)
class ScoredSentence:
    line: int
    """The line's number in the validation set, from 1."""
    source: str
    translation: str
    reference: str
    chrf: float


@dataclass(frozen=True)
class WorstSentences:
    """One validation set's sentences with the lowest chrF, worst first."""

    subset: str
    update: int
    sentences: list[ScoredSentence]


def write_worst_sentences(folder: Path, subsets: Sequence[WorstSentences]) -> None:
    write_run_file(folder, WORST_SENTENCES, json.dumps(list(map(asdict, subsets))))


def read_worst_sentences(folder: Path) -> list[WorstSentences]:
    """Return each validation set's worst sentences, or nothing if the run has recorded none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return [
            WorstSentences(
                entry["subset"],
                entry["update"],
                [ScoredSentence(**sentence) for sentence in entry["sentences"]],
            )
            for entry in json.loads(run_file(folder, WORST_SENTENCES).read_bytes())
        ]
    return []
