"""Between the lines that a user gives, and the ids that a model reads."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipetrain.data.corpora.indexed import Sentences, write_sentences
from pipetrain.data.corpora.report import report, warn_of_unknown
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.tokenizers.interface import Side, Tokenizer
from pipetrain.inference.lost_text import LostText
from pipetrain.models.task import Task

log = logging.getLogger(__name__)

Pair = tuple[str, str]


class PairReader:
    """Encodes pairs block by block, to be scored, and warns of what the model cannot take."""

    def __init__(self, task: Task) -> None:
        self._tokenizer, self._config = task.tokenizer, task.config
        self._lines = self._tokens = self._unknown = 0

    def encode(self, pairs: Sequence[Pair]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        tokenizer, model, losses = self._tokenizer, self._config.model, LostText()
        sources, targets = [], []
        for line, (source_text, target_text) in enumerate(pairs, self._lines + 1):
            readable = tokenizer.readable(source_text)
            source, target = (
                tokenizer.encode_source(readable.text),
                tokenizer.encode_target(target_text),
            )
            losses.note_unreadable(line, readable.lost)
            if len(source) > model.max_source_positions:
                log.warning(
                    f"line {line} has {len(source):,} tokens; only "
                    f"{model.max_source_positions:,} are read"
                )
            if len(target) > model.max_target_positions:
                log.warning(
                    f"the target on line {line} has {len(target):,} tokens, and the model takes "
                    f"{model.max_target_positions:,}, so it gets no score"
                )
            self._tokens += len(source)
            self._unknown += tokenizer.vocabulary.count_unknown(source)
            sources.append(source)
            targets.append(target)
        self._lines += len(pairs)
        losses.warn(self._config)
        return sources, targets

    def finish(self) -> None:
        warn_of_unknown("the input", self._unknown / max(self._tokens, 1))


def as_text(task: Task, ids: Iterable[int]) -> str:
    style = task.config.generation
    return task.tokenizer.decode(ids, remove_bpe=style.remove_bpe, detok=style.detok)


def source_as_text(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """Return the line that these ids encode, without the prefix that the tokenizer adds."""
    prefix = tokenizer.source_prefix.strip()
    return tokenizer.decode_source(ids).removeprefix(prefix).lstrip()


def subword_mark(tokenizer: Tokenizer) -> str | None:
    return tokenizer.subword_mark


@dataclass(frozen=True)
class _HeldSplit(Split):
    source_lines: list[str] = field(default_factory=list)
    target_lines: list[str] = field(default_factory=list)

    def sources(self) -> list[str]:
        return self.source_lines

    def references(self) -> list[str]:
        return self.target_lines


def as_split(task: Task, name: str, pairs: Sequence[Pair]) -> Split:
    """In memory, so the text may come from a pipe."""
    tokenizer, (sources, targets) = task.tokenizer, zip(*pairs, strict=True)
    split = _HeldSplit(
        name,
        _held(list(map(tokenizer.encode_source, sources)), tokenizer.vocabulary.source),
        _held(list(map(tokenizer.encode_target, targets)), tokenizer.vocabulary.target),
        source_lines=list(sources),
        target_lines=list(targets),
    )
    limits = task.config.model.max_source_positions, task.config.model.max_target_positions
    report(Corpus(tokenizer, {name: split}), "", *limits, task.config.data.truncate_source)
    return split


def _held(rows: Sequence[np.ndarray], side: Side) -> Sentences:
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        prefix, sizes = Path(folder, "ids"), np.array([len(row) for row in rows])
        write_sentences(prefix, side.size, [(np.concatenate(rows), sizes)])
        sentences = Sentences(prefix, side)
        sentences.hold()
    return sentences
