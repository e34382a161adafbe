"""Converts between the lines that a user gives and the ids that a model reads."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipetrain.data.corpora.indexed import Sentences, write_sentences
from pipetrain.data.corpora.report import log_corpus_stats, warn_of_unknown
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.tokenizers.interface import SideVocabulary, Tokenizer
from pipetrain.inference.lost_text import LostText
from pipetrain.models.task import Task

log = logging.getLogger(__name__)

Pair = tuple[str, str]


class PairEncoder:
    """Encodes pairs block by block, to be scored, and warns of what the model cannot take."""

    def __init__(self, task: Task) -> None:
        self._tokenizer, self._config = task.tokenizer, task.config
        self._lines = self._tokens = self._unknown = 0

    def encode(self, pairs: Sequence[Pair]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the ids of the next pairs' sources and targets, and warn of over-long lines."""
        tokenizer, model, lost = self._tokenizer, self._config.model, LostText()
        sources, targets = [], []
        for line, (source_text, target_text) in enumerate(pairs, self._lines + 1):
            readable = tokenizer.readable(source_text)
            source = tokenizer.encode_source(readable.text)
            target = tokenizer.encode_target(target_text)
            lost.note_unreadable(line, readable.lost)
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
            self._tokens += len(source) - tokenizer.vocabulary.source.prompt_length
            self._unknown += tokenizer.vocabulary.count_unknown(source)
            sources.append(source)
            targets.append(target)
        self._lines += len(pairs)
        lost.warn(self._config)
        return sources, targets

    def finish(self) -> None:
        """Warn if a large share of all the sources' tokens was unknown."""
        warn_of_unknown("the input", self._unknown / max(self._tokens, 1))


def decode_target(task: Task, ids: Iterable[int], unknown: str = "<unk>") -> str:
    """Return target ids as text, as --remove-bpe and --detok ask for it."""
    remove_bpe, detok = task.config.generation.remove_bpe, task.config.generation.detok
    return task.tokenizer.decode(ids, remove_bpe=remove_bpe, detok=detok, unknown=unknown)


def decode_source_without_prefix(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """Return the line that these ids encode, without the prefix that the tokenizer adds."""
    prefix = tokenizer.source_prefix.strip()
    return tokenizer.decode_source(ids).removeprefix(prefix).lstrip()


@dataclass(frozen=True)
class _InMemorySplit(Split):
    """A split that keeps its lines of text in memory."""

    source_lines: list[str] = field(default_factory=list)
    target_lines: list[str] = field(default_factory=list)

    def sources(self) -> list[str]:
        return self.source_lines

    def references(self) -> list[str]:
        return self.target_lines


def make_split(task: Task, name: str, pairs: Sequence[Pair]) -> Split:
    """Encode pairs of text as a split in memory, so that they may come from a pipe."""
    tokenizer, (sources, targets) = task.tokenizer, zip(*pairs, strict=True)
    source_ids = [tokenizer.encode_source(line) for line in sources]
    target_ids = [tokenizer.encode_target(line) for line in targets]
    split = _InMemorySplit(
        name,
        _in_memory_sentences(source_ids, tokenizer.vocabulary.source),
        _in_memory_sentences(target_ids, tokenizer.vocabulary.target),
        source_lines=list(sources),
        target_lines=list(targets),
    )
    limits = task.config.model.max_source_positions, task.config.model.max_target_positions
    corpus = Corpus(tokenizer, {name: split})
    log_corpus_stats(corpus, "", *limits, task.config.data.truncate_source)
    return split


def _in_memory_sentences(rows: Sequence[np.ndarray], side: SideVocabulary) -> Sentences:
    """Return rows of ids as `Sentences` that need no file."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        prefix, sizes = Path(folder, "ids"), np.array([len(row) for row in rows])
        write_sentences(prefix, side.size, [(np.concatenate(rows), sizes)])
        sentences = Sentences(prefix, side)
        sentences.load_into_memory()
    return sentences
