"""What the rest of pipetrain knows of a tokenizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pipetrain.data.tokenizers.characters import Readable
from pipetrain.schema import DataConfig

Direction = tuple[str, str]
"""A source language and a target language."""


class TrainingText(NamedTuple):
    """The lines of one corpus. Each side can be read once."""

    direction: Direction
    sources: Iterable[str]
    targets: Iterable[str]


def adds_characters(data: DataConfig) -> bool:
    """Whether fine-tuning may add tokens that --add-tokens does not name."""
    return "none" not in (data.add_tokens or ())


def asked_tokens(data: DataConfig) -> list[str]:
    """Return the tokens of --add-tokens, once each. `none` is a switch, not a token."""
    return [token for token in dict.fromkeys(data.add_tokens or ()) if token != "none"]


@dataclass(frozen=True)
class Side:
    """The ids of one language: how many there are, and which stand around every sentence."""

    size: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    masked: int | None = None
    """A model does not see it in a sentence. In fairseq, that is so for a literal <pad>."""

    @property
    def blank(self) -> int:
        """The length of a sentence without text."""
        return len(self.before) + len(self.after)

    def framed(self, ids: Iterable[int]) -> np.ndarray:
        return np.array([*self.before, *ids, *self.after], dtype=np.int64)

    def cut(self, sentence: np.ndarray, limit: int) -> np.ndarray:
        """What a model reads of a source: at most so many tokens, with the same ending."""
        if len(sentence) > limit:
            sentence = np.append(sentence[: limit - len(self.after)], self.after)
        return sentence if self.masked is None else sentence[sentence != self.masked]


@dataclass(frozen=True)
class Vocabulary:
    """All that a model or a search needs to know of the tokens."""

    source: Side
    target: Side
    start: int
    """The decoder's first input."""
    end: int
    """It finishes a translation."""
    pad: int
    unknown: int
    first: int | None = None
    """Every translation must begin with it."""
    spelling: range = range(0)
    """The bytes that spell the characters which have no token."""

    def count_unknown(self, ids: np.ndarray) -> int:
        """The tokens that stand for text which the vocabulary has not learned."""
        spelled = (ids >= self.spelling.start) & (ids < self.spelling.stop)
        return int(np.count_nonzero(spelled | (ids == self.unknown)))


class Tokenizer(Protocol):
    """Text to ids and back, for one pair of languages. It can be pickled."""

    @property
    def source_lang(self) -> str: ...

    @property
    def target_lang(self) -> str: ...

    @property
    def source_prefix(self) -> str:
        """The text that is put before each source."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def is_slow(self) -> bool:
        """Even a small corpus is worth several processes."""

    @property
    def is_multilingual(self) -> bool:
        """It serves other languages than its present two."""

    def readable(self, line: str) -> Readable:
        """Return a source line with stand-ins for unknown letters, and what is still unknown."""

    def split_prefix(self, line: str) -> tuple[str, str]:
        """Return the language tag or task that a source line begins with, if any, and the rest.

        Each part of a line that is translated in parts needs that beginning.
        """

    def encode_source(self, line: str) -> np.ndarray: ...

    def encode_target(self, line: str) -> np.ndarray: ...

    def decode(
        self,
        ids: Iterable[int],
        *,
        remove_bpe: str | None = None,
        detok: str | None = None,
        unknown: str = "<unk>",
    ) -> str:
        """One line of target text."""

    def decode_source(self, ids: Iterable[int]) -> str: ...

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        """A reference, in the form that `decode` gives."""

    def same_vocabulary(self, other: Any) -> bool: ...

    def new_ids(self, earlier: Any) -> tuple[list[int], list[int]]:
        """Return the source ids and the target ids of the tokens that `earlier` lacks, sorted.

        `earlier` is the tokenizer that this one was made from. A new token may take a row that
        the model already has but never used, such as one of T5's spare rows.
        """

    def with_languages(self, source: str, target: str) -> Self: ...

    def with_directions(self, directions: Sequence[Direction]) -> Self:
        """For one model that learns all of these. `with_languages` then picks one."""

    def with_flags(self, data: DataConfig) -> Self:
        """With what the flags add to it. Those that contradict it are refused."""

    def adapted_to(self, texts: Sequence[TrainingText], data: DataConfig) -> Self:
        """Add what a new fine-tuning run needs: the texts' characters, and a prefix or tag."""

    def to_files(self) -> dict[str, bytes]:
        """By name, as they lie in a checkpoint."""
