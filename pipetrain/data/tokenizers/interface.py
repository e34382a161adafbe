"""What the rest of pipetrain knows of a tokenizer."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from pipetrain.data.tokenizers.characters import ReadableLine
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.splitters import Splitter
from pipetrain.data.tokenizers.subword_models import Subword
from pipetrain.schema import DataConfig

Direction = tuple[str, str]
"""A source language and a target language."""
CorpusPrefix = tuple[Direction, str | None]
"""A corpus's direction, and the prefix that was given for it, if any."""
UnicodeForm = Literal["NFC", "NFKC"]
UsedIds = tuple[Collection[int], Collection[int]]
"""The ids that occur in some sources, and those that occur in their targets."""


class TrainingText(NamedTuple):
    """The lines of one corpus. Each side can be read again and again."""

    direction: Direction
    sources: Iterable[str]
    targets: Iterable[str]


def may_add_characters(data: DataConfig) -> bool:
    """Return whether fine-tuning may add tokens that --add-tokens does not name."""
    return "none" not in (data.add_tokens or ())


def requested_tokens(data: DataConfig) -> list[str]:
    """Return the tokens of --add-tokens, once each. `none` is a switch, not a token."""
    return [token for token in dict.fromkeys(data.add_tokens or ()) if token != "none"]


@dataclass(frozen=True)
class SideVocabulary:
    """The ids of one language: how many there are, and which stand around every sentence."""

    size: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    masked: int | None = None
    """An id that a model does not see in a sentence, as fairseq's do not see a literal <pad>."""
    is_prompt: bool = False
    """Whether `before` and `after` are a prompt's. They may be long, and `after` may be empty."""

    @property
    def empty_length(self) -> int:
        """The number of ids in a sentence without text."""
        return len(self.before) + len(self.after)

    @property
    def prompt_length(self) -> int:
        """The number of ids that a prompt adds to every text, which its length should not count."""
        return self.empty_length if self.is_prompt else 0

    def add_special_ids(self, ids: Iterable[int]) -> np.ndarray:
        """Return the ids of a text with those that stand before and after every sentence."""
        return np.array([*self.before, *ids, *self.after], dtype=np.int64)

    def truncate(self, sentence: np.ndarray, limit: int) -> np.ndarray:
        """Return what a model reads of a source: at most `limit` ids, with the same ending."""
        if len(sentence) > limit:
            sentence = np.append(sentence[: limit - len(self.after)], np.array(self.after, int))
        return sentence if self.masked is None else sentence[sentence != self.masked]


@dataclass(frozen=True)
class Vocabulary:
    """All that a model or a search needs to know of the tokens."""

    source: SideVocabulary
    target: SideVocabulary
    start: int
    """The decoder's first input."""
    end: int
    """The token that ends each target in training."""
    pad: int
    unknown: int | None
    """None if the vocabulary has no such token, as one of bytes has not."""
    first: int | None = None
    """The token with which every translation must begin."""
    spelling: range = range(0)
    """The ids of the byte tokens, which spell the characters that have no token."""
    other_ends: tuple[int, ...] = ()
    """Further tokens that end a translation, such as a chat model's end of turn."""

    @property
    def ends(self) -> tuple[int, ...]:
        """Every token that ends a translation, with `end` first."""
        return (self.end, *self.other_ends)

    def count_unknown(self, ids: np.ndarray) -> int:
        """Count the tokens that stand for text which the vocabulary has not learned."""
        spelled = (ids >= self.spelling.start) & (ids < self.spelling.stop)
        return int(np.count_nonzero(spelled | (ids == self.unknown)))


class Tokenizer(Protocol):
    """Turns text into ids and back, for one pair of languages. Picklable.

    Callers ask these members what a tokenizer can do, and do not test its class.
    """

    # Encoding and decoding

    @property
    def vocabulary(self) -> Vocabulary: ...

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
        """Return target ids as one line of text, with the word `unknown` for each unknown token."""

    def decode_source(self, ids: Iterable[int]) -> str: ...

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        """Undo a reference's tokenising as `decode` does, so that the two can be compared."""

    def readable(self, line: str) -> ReadableLine:
        """Return a source line with stand-ins for unknown letters, and what is still unknown."""

    def without_detokenizing(self, joins_subwords: bool) -> Self:
        """Return a tokenizer whose `decode` writes tokens, as in fairseq's H- lines, if it can."""

    # The steps between text and tokens

    @property
    def subword_method(self) -> str:
        """The value of --bpe that splits words, or `pretrained` for a method that it brings."""

    @property
    def subword_mark(self) -> str | None:
        """The value of --remove-bpe that joins the output, if the training text came segmented."""

    @property
    def uses_moses(self) -> bool:
        """Whether pipetrain runs Moses's tokenizer first, which is slow."""

    @property
    def lowercases(self) -> bool:
        """Whether pipetrain puts text in lower case first."""

    @property
    def unicode_form(self) -> UnicodeForm | None:
        """The form to which encoding normalises target text, if any."""

    # The tokens

    @property
    def dictionaries(self) -> tuple[Dictionary, Dictionary] | None:
        """The source's and the target's dictionary, or None if it cannot read prepared ids."""

    @property
    def reads_letters(self) -> bool:
        """False for a source vocabulary that is mostly numbers and signs."""

    @property
    def reads_moses_escapes(self) -> bool:
        """Whether the training text came escaped by Moses, which writes `'` as `&apos;`."""

    @property
    def added_tokens(self) -> Sequence[str]:
        """The tokens that fine-tuning has added to a tokenizer of `transformers`."""

    @property
    def fixed_tokens(self) -> Sequence[str]:
        """The tokens that were added whole, which augmenting neither splits nor recases."""

    def splitters(self) -> tuple[Splitter | None, Splitter | None]:
        """Return what splits each side's tokens for --subword-dropout, or None if nothing can."""

    @property
    def new_subwords(self) -> Sequence[Subword]:
        """The subwords of --new-subwords, each after its parts. Those of earlier runs may lack."""

    def token_lists(self) -> tuple[Sequence[str | None], Sequence[str | None]]:
        """Return the token of each source id and of each target id. An unused row has None."""

    def has_source_token(self, token: str) -> bool: ...

    def can_spell(self, text: str) -> bool:
        """Return whether the model has the tokens to copy the text from a source to a target."""

    def same_vocabulary(self, other: Any) -> bool:
        """Return whether `other` is the same vocabulary, as resuming and averaging require."""

    def same_tokens(self, other: Any) -> bool:
        """Return whether each id is the same token to both, as an ensemble requires."""

    def new_ids(self, earlier: Any) -> tuple[list[int], list[int]]:
        """Return the source ids and the target ids of the tokens that `earlier` lacks, sorted.

        `earlier` is the tokenizer that this one was made from. A new token may take a row that
        the model already has but never used, such as one of T5's spare rows.
        """

    # Languages and prefixes

    @property
    def source_lang(self) -> str: ...

    @property
    def target_lang(self) -> str: ...

    @property
    def target_code(self) -> str:
        """The model's code for the target language, such as `deu_Latn`, or else `target_lang`."""

    @property
    def is_multilingual(self) -> bool:
        """Whether it serves other languages than its present two."""

    @property
    def trained_languages(self) -> Sequence[str]:
        """The spellings that -s and -t are turned into. Empty if it finds its own codes."""

    @property
    def source_prefix(self) -> str:
        """The text that is put before each source."""

    @property
    def untagged_prefix(self) -> str:
        """`source_prefix` without `tag`, which is what --source-prefix replaces."""

    @property
    def prompt(self) -> str | None:
        """A decoder-only model's instruction, with its fields. None for any other model."""

    @property
    def tag(self) -> str:
        """The token, such as `<2de>`, that pipetrain made to name the target language, if any."""

    @property
    def task_prefixes(self) -> dict[Direction, str]:
        """The prefixes of the present direction and of those that fine-tuning has taught it."""

    @property
    def prefix_chooses_direction(self) -> bool:
        """Whether --source-prefix can ask the model for another direction than its own."""

    @property
    def has_other_tasks(self) -> bool:
        """Whether the model has prefixes for other tasks than translation, as T5 has."""

    def usable_prefixes(self, is_fine_tuned: bool) -> set[str]:
        """Return the tags and tasks with which a source can ask for a language or a task.

        A model that was fine-tuned on one task is taken to have lost the others.
        """

    def split_prefix(self, line: str) -> tuple[str, str]:
        """Return the language tag or task that a source line begins with, if any, and the rest.

        Each part of a line that is translated in parts needs that beginning.
        """

    def check_serves(self, direction: Direction, name: str) -> None:
        """Refuse a direction that the multilingual model `name` surely has not learned."""

    # Changed copies

    def with_languages(self, source: str, target: str) -> Self: ...

    def with_directions(self, directions: Sequence[Direction]) -> Self:
        """Return the tokenizer of a model that learns all of these. `with_languages` picks one."""

    def with_flags(self, data: DataConfig) -> Self:
        """Return a copy with what the flags add. Flags that contradict it are refused."""

    def adapt_to_texts(self, texts: Sequence[TrainingText], data: DataConfig) -> Self:
        """Add what a new fine-tuning run needs: characters, subwords, and a prefix or tag."""

    def adapt_to_prefixes(self, prefixes: Sequence[CorpusPrefix], may_add_tokens: bool) -> Self:
        """Prepare a new run for its corpora's directions and own prefixes, and apply none."""

    def to_files(self) -> dict[str, bytes]:
        """Return the contents, by name, of the files that store it in today's format."""


@runtime_checkable
class Trimmable(Protocol):
    """A tokenizer that takes --trim-vocabulary."""

    def trimmed_to(self, used: UsedIds) -> Tokenizer:
        """Return a renumbered copy with the `used` tokens, and all that spelling and prompts need.

        A text that is made of those tokens is split as before.
        """
