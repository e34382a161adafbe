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
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.task import Task

log = logging.getLogger(__name__)

Pair = tuple[str, str]


class Reader:
    """Encodes a text block by block, and warns of what the model cannot take."""

    def __init__(self, task: Task) -> None:
        self._tokenizer, self._model = task.tokenizer, task.config.model
        self._lines = self._tokens = self._unknown = 0

    def sources(self, lines: Iterable[str]) -> list[np.ndarray]:
        found = list(map(self._tokenizer.encode_source, lines))
        vocabulary, limit = self._tokenizer.vocabulary, self._model.max_source_positions
        for ids in found:
            self._lines += 1
            if len(ids) > limit:
                log.warning(f"line {self._lines} has {len(ids):,} tokens; only {limit:,} are read")
            self._tokens += len(ids)
            self._unknown += vocabulary.count_unknown(ids)
        return found

    def pairs(self, pairs: Sequence[Pair]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        targets = [self._tokenizer.encode_target(target) for _, target in pairs]
        limit = self._model.max_target_positions
        for line, ids in enumerate(targets, self._lines + 1):
            if len(ids) > limit:
                log.warning(
                    f"the target on line {line} has {len(ids):,} tokens, and the model takes "
                    f"{limit:,}, so it gets no score"
                )
        return self.sources(source for source, _ in pairs), targets

    def finish(self) -> None:
        warn_of_unknown("the input", self._unknown / max(self._tokens, 1))


def as_text(task: Task, ids: Iterable[int]) -> str:
    style = task.config.generation
    return task.tokenizer.decode(ids, remove_bpe=style.remove_bpe, detok=style.detok)


def source_as_text(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """Return the line that these ids encode, without the prefix that the tokenizer adds."""
    prefix = getattr(tokenizer, "source_prefix", "").strip()
    return tokenizer.decode_source(ids).removeprefix(prefix).lstrip()


def subword_mark(tokenizer: Tokenizer) -> str | None:
    """Return the value of --remove-bpe that joins the subwords of data that came segmented."""
    if not isinstance(tokenizer, SubwordTokenizer) or tokenizer.segmenter.bpe != "none":
        return None
    symbols = [symbol for symbol, _ in tokenizer.target_dictionary.entries]
    counts = {
        "@@ ": sum(symbol.endswith("@@") and symbol != "@@" for symbol in symbols),
        "sentencepiece": sum(symbol.startswith("\u2581") for symbol in symbols),
    }
    return next((mark for mark, count in counts.items() if count > len(symbols) // 100), None)


@dataclass(frozen=True)
class _HeldSplit(Split):
    lines: list[str] = field(default_factory=list)

    def references(self) -> list[str]:
        return self.lines


def as_split(task: Task, name: str, pairs: Sequence[Pair]) -> Split:
    """In memory, so the text may come from a pipe."""
    tokenizer, (sources, targets) = task.tokenizer, zip(*pairs, strict=True)
    split = _HeldSplit(
        name,
        _held(list(map(tokenizer.encode_source, sources)), tokenizer.vocabulary.source),
        _held(list(map(tokenizer.encode_target, targets)), tokenizer.vocabulary.target),
        lines=list(targets),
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
