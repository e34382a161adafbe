"""pipetrain's own tokenizer, which is a segmenter and two dictionaries."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pipetrain.data.text import stream_lines
from pipetrain.data.tokenizers.characters import Alphabet, ReadableLine
from pipetrain.data.tokenizers.coverage import (
    add_missing_characters,
    find_missing_characters,
    make_alphabet,
)
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD, UNK, Dictionary
from pipetrain.data.tokenizers.interface import (
    CorpusPrefix,
    Direction,
    SideVocabulary,
    Tokenizer,
    TrainingText,
    UnicodeForm,
    Vocabulary,
    may_add_characters,
    requested_tokens,
)
from pipetrain.data.tokenizers.languages import contradicts
from pipetrain.data.tokenizers.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    MODEL_FILES,
    dictionary_name,
    parse_manifest,
)
from pipetrain.data.tokenizers.own_extending import add_new_subwords
from pipetrain.data.tokenizers.pieces import BYTES, sentencepiece_dictionary
from pipetrain.data.tokenizers.prompts import refuse_prompt
from pipetrain.data.tokenizers.segmenter import (
    Segmenter,
    apply_segmenter_flags,
    join_subwords,
    moses_detokenize,
)
from pipetrain.data.tokenizers.splitters import Splitter, segmenter_splitter
from pipetrain.data.tokenizers.subword_models import Subword
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig


@dataclass(frozen=True)
class SubwordTokenizer:
    """A segmenter splits text into symbols, which the dictionaries number. See `Tokenizer`."""

    source_lang: str
    target_lang: str
    source_dictionary: Dictionary
    target_dictionary: Dictionary
    segmenter: Segmenter = field(default_factory=Segmenter, repr=False)
    source_prefix: str = ""
    directions: tuple[Direction, ...] = ()
    """The directions that the model has learned, if there are several."""
    spelled: str = ""
    """Characters without a token that the model was fine-tuned to read as bytes."""
    new_subwords: tuple[Subword, ...] = field(default=(), compare=False, repr=False)
    """The subwords that have just been added. The model holds them, so these are not stored."""

    prefix_chooses_direction = False
    has_other_tasks = False
    added_tokens = ()
    prompt = None

    @property
    def target_code(self) -> str:
        return self.target_lang

    @property
    def trained_languages(self) -> list[str]:
        """The languages as training spelled them."""
        directions = [(self.source_lang, self.target_lang), *self.directions]
        return [lang for direction in directions for lang in direction]

    @property
    def task_prefixes(self) -> dict[Direction, str]:
        direction = self.source_lang, self.target_lang
        return {direction: self.source_prefix} if self.source_prefix and all(direction) else {}

    def check_serves(self, direction: Direction, name: str) -> None:
        """Refuse a source language that the multilingual model `name` has not learned."""
        source, sources = direction[0], list(dict.fromkeys(lang for lang, _ in self.directions))
        if source not in sources and contradicts(source, "+".join(sources)):
            raise UserError(
                f"{name} translates from {' and '.join(sources)}, not from {source}. "
                "Name one of those with -s."
            )

    @property
    def is_multilingual(self) -> bool:
        return bool(self.directions)

    @property
    def tag(self) -> str:
        return f"<2{self.target_lang}>" if len(self._target_langs) > 1 else ""

    @property
    def untagged_prefix(self) -> str:
        return self.source_prefix.removeprefix(f"{self.tag} " if self.tag else "")

    def _with_prefix(self, text: str) -> "SubwordTokenizer":
        """Return a copy that puts this text before each source, after the tag if there is one."""
        return replace(self, source_prefix=f"{self.tag} {text}" if self.tag else text)

    @property
    def _target_langs(self) -> list[str]:
        return list(dict.fromkeys(target for _, target in self.directions))

    @property
    def _tag_symbol(self) -> str:
        """The tag's symbol. With the mark of a word's start, it is one piece to other tools too."""
        marked, known = f"\u2581{self.tag}", self.source_dictionary.ids
        # A model that learned from segmented text may be given its sentencepiece model only later.
        is_unmarked = self.tag in known and marked not in known and self.has_other_dictionaries
        return marked if self.segmenter.bpe == "sentencepiece" and not is_unmarked else self.tag

    @property
    def vocabulary(self) -> Vocabulary:
        return replace(dictionary_vocabulary(*map(len, self.dictionaries)), spelling=self._byte_ids)

    @cached_property
    def _byte_ids(self) -> range:
        """The ids of sentencepiece's 256 byte pieces, if both dictionaries have them."""
        sides = self.dictionaries
        first = sides[0].ids.get(next(iter(BYTES)), 0)
        in_a_row = all(side.symbols[first : first + len(BYTES)] == list(BYTES) for side in sides)
        spells = in_a_row and self.segmenter.bpe == "sentencepiece"
        return range(first, first + len(BYTES)) if spells else range(0)

    @cached_property
    def has_other_dictionaries(self) -> bool:
        """Whether the dictionaries differ from sentencepiece's pieces, as fairseq's counts do."""
        if self.segmenter.bpe != "sentencepiece":
            return False
        pieces = sentencepiece_dictionary(self.segmenter.model)
        return not self.source_dictionary == self.target_dictionary == pieces

    @property
    def subword_method(self) -> str:
        return self.segmenter.bpe

    @property
    def uses_moses(self) -> bool:
        return self.segmenter.moses

    @property
    def lowercases(self) -> bool:
        return self.segmenter.lowercase

    @property
    def unicode_form(self) -> UnicodeForm | None:
        return "NFC" if self.segmenter.bpe == "sentencepiece" else None

    @property
    def subword_mark(self) -> str | None:
        return self.target_dictionary.subword_mark() if self.segmenter.bpe == "none" else None

    @property
    def dictionaries(self) -> tuple[Dictionary, Dictionary]:
        return self.source_dictionary, self.target_dictionary

    @property
    def reads_letters(self) -> bool:
        symbols = self.source_dictionary.common_symbols()
        return 2 * sum(any(map(str.isalpha, symbol)) for symbol in symbols) >= len(symbols)

    @property
    def reads_moses_escapes(self) -> bool:
        stems = (symbol.strip("\u2581&@") for symbol in self.source_dictionary.common_symbols())
        return not self.uses_moses and any(stem.startswith(("apos;", "quot;")) for stem in stems)

    @property
    def fixed_tokens(self) -> list[str]:
        return self.segmenter.fixed_tokens()

    def splitters(self) -> tuple[Splitter | None, Splitter | None]:
        source, target = (segmenter_splitter(self.segmenter, side) for side in self.token_lists())
        return source, target

    def token_lists(self) -> tuple[list[str], list[str]]:
        return self.source_dictionary.symbols, self.target_dictionary.symbols

    def has_source_token(self, token: str) -> bool:
        return token in self.source_dictionary.ids

    def can_spell(self, text: str) -> bool:
        sides = self.encode_source(text), self.encode_target(text)
        return not any(map(self.vocabulary.count_unknown, sides))

    def without_detokenizing(self, joins_subwords: bool) -> "SubwordTokenizer":
        """Return a copy whose `decode` writes subwords, or with `joins_subwords` Moses's words."""
        if joins_subwords and self.segmenter.bpe != "none":
            return self._with_steps(moses=False, lowercase=self.lowercases)
        return replace(self, segmenter=Segmenter())

    def readable(self, line: str) -> ReadableLine:
        return self._source_alphabet.readable(line)

    @cached_property
    def _source_alphabet(self) -> Alphabet:
        return make_alphabet(self.segmenter, self.source_dictionary, self.source_lang, self.spelled)

    def usable_prefixes(self, is_fine_tuned: bool) -> set[str]:
        bare = self._with_prefix("")
        return {bare.with_languages(*direction).source_prefix for direction in self.directions}

    def split_prefix(self, line: str) -> tuple[str, str]:
        return "", line  # A line cannot choose this model's task.

    def encode_source(self, line: str) -> np.ndarray:
        has_text = bool(line.strip())
        line = self.untagged_prefix + line if has_text else line
        symbols = self.segmenter.split(line, self.source_lang)
        if self.tag and has_text:  # Moses would split the tag.
            symbols = [self._tag_symbol, *symbols]
        return _to_ids(symbols, self.source_dictionary)

    def encode_target(self, line: str) -> np.ndarray:
        return _to_ids(self.segmenter.split(line, self.target_lang), self.target_dictionary)

    def decode(
        self,
        ids: Iterable[int],
        *,
        remove_bpe: str | None = None,
        detok: str | None = None,
        unknown: str = "<unk>",
    ) -> str:
        symbols = _to_symbols(ids, self.target_dictionary, unknown)
        if remove_bpe and self.segmenter.bpe == "none":  # Subwords are joined before words are.
            symbols = join_subwords(" ".join(symbols), remove_bpe).split()
        return self.postprocess(self.segmenter.join(symbols, self.target_lang), detok=detok)

    def decode_source(self, ids: Iterable[int]) -> str:
        symbols = _to_symbols(ids, self.source_dictionary, "<unk>")
        return self.segmenter.to_one_line(self.segmenter.join(symbols, self.source_lang))

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        if remove_bpe and self.segmenter.bpe == "none":
            line = join_subwords(line, remove_bpe)
        if detok == "moses" and not self.segmenter.moses:
            line = moses_detokenize(line, self.target_lang)
        return self.segmenter.to_one_line(line)

    def same_vocabulary(self, other: object) -> bool:
        return isinstance(other, SubwordTokenizer) and self.dictionaries == other.dictionaries

    same_tokens = same_vocabulary

    def is_read_by(self, model: Tokenizer) -> bool:
        """Return whether a folder that this tokenizer prepared has the ids of `model`."""
        theirs = model.dictionaries
        return bool(theirs and all(map(Dictionary.has_ids_of, theirs, self.dictionaries)))

    def new_ids(self, earlier: "SubwordTokenizer") -> tuple[list[int], list[int]]:
        return (
            self.source_dictionary.new_ids(earlier.source_dictionary),
            self.target_dictionary.new_ids(earlier.target_dictionary),
        )

    def with_languages(self, source: str, target: str) -> "SubwordTokenizer":
        """Return a copy for another direction, with that target's tag if the model has tags."""
        if self.directions and target not in self._target_langs:
            raise UserError(
                f"the model translates into {' and '.join(self._target_langs)}, not into {target}. "
                "Name one of those with -t, or teach it another with data.corpora."
            )
        tokenizer = replace(self, source_lang=source, target_lang=target)
        return tokenizer._with_prefix(self.untagged_prefix)

    def with_directions(self, directions: Sequence[Direction]) -> "SubwordTokenizer":
        """Return a copy that serves these directions too, with tags if the targets differ."""
        known = tuple(dict.fromkeys([*self.directions, *directions]))
        tokenizer = replace(self, directions=known if len(known) > 1 else ())
        if tokenizer.tag and not self.tag:  # An earlier run's prefix may name a language.
            tokenizer = tokenizer._with_prefix("")
        if tokenizer.tag:
            tags = [tokenizer.with_languages(*direction)._tag_symbol for direction in known]
            # The tags pass neither through Moses nor into lower case.
            bare = tokenizer._with_steps(moses=False, lowercase=False)
            tagged = bare._with_tokens(list(dict.fromkeys(tags)))
            tokenizer = tagged._with_steps(moses=self.uses_moses, lowercase=self.lowercases)
        return tokenizer.with_languages(*directions[0])

    def with_flags(self, data: DataConfig) -> "SubwordTokenizer":
        """Return a copy with the steps of segmenting, the prefix and the tokens of the flags."""
        refuse_prompt(data)
        segmenter = apply_segmenter_flags(self.segmenter, data)
        if data.lang_codes:
            raise UserError("--lang-codes is for a multilingual pretrained model. Leave it out.")
        prefix = self.untagged_prefix if data.source_prefix is None else data.source_prefix
        if self.tag and prefix.strip().startswith(tuple(f"<2{t}>" for t in self._target_langs)):
            raise UserError(
                f"--source-prefix {prefix!r} has a language's tag, which the model gets anyway. "
                "Leave the tag out; -t picks the language."
            )
        tokenizer = replace(self, segmenter=segmenter)._with_prefix(prefix)
        if tokens := requested_tokens(data):
            tokenizer = tokenizer._with_tokens(tokens)
        for symbol in data.user_defined_symbols or ():
            known = any(symbol in dictionary.ids for dictionary in tokenizer.dictionaries)
            if tokenizer.segmenter.splits(symbol) or not known:
                raise UserError(
                    f"--user-defined-symbols has {symbol!r}, but this vocabulary was made without "
                    "it. Prepare the text again with the flag, or give --add-tokens to a model "
                    "that is fine-tuned."
                )
        return tokenizer

    def adapt_to_texts(self, texts: Sequence[TrainingText], data: DataConfig) -> "SubwordTokenizer":
        """Return a copy for fine-tuning, with new tokens, characters and subwords."""
        tokenizer = self.with_flags(data)._with_characters(texts, may_add_characters(data))
        return add_new_subwords(tokenizer, texts, data.new_subwords)

    def _with_characters(self, texts: Sequence[TrainingText], may_add: bool) -> "SubwordTokenizer":
        """Return a copy that reads the texts' characters, as bytes or as tokens of their own."""
        if self._byte_ids:
            sources = (line for text in texts for line in text.sources)
            missing = find_missing_characters(self._source_alphabet, sources)
            return replace(self, spelled="".join(sorted(missing.union(self.spelled))))
        # A dictionary of whole words cannot spell, whatever letters it gets.
        if self.segmenter.bpe == "none" or not may_add:
            return self
        segmenter, (source, target) = add_missing_characters(
            self.segmenter, self.dictionaries, texts
        )
        return replace(
            self, segmenter=segmenter, source_dictionary=source, target_dictionary=target
        )

    def adapt_to_prefixes(
        self, prefixes: Sequence[CorpusPrefix], may_add_tokens: bool
    ) -> "SubwordTokenizer":
        """Return a copy with the prefixes' symbols. sentencepiece can spell them as it is."""
        if self.segmenter.bpe == "sentencepiece" or not may_add_tokens:
            return self
        symbols = [
            symbol
            for (lang, _), prefix in prefixes
            for symbol in self.segmenter.split(prefix or "", lang)
        ]
        source = self.source_dictionary.extended(symbols)
        is_joint = self.source_dictionary == self.target_dictionary
        target = source if is_joint else self.target_dictionary
        return replace(self, source_dictionary=source, target_dictionary=target)

    def _with_steps(self, *, moses: bool, lowercase: bool) -> "SubwordTokenizer":
        return replace(self, segmenter=replace(self.segmenter, moses=moses, lowercase=lowercase))

    def _with_tokens(self, tokens: Sequence[str]) -> "SubwordTokenizer":
        """Return a copy with new tokens. Every id keeps its meaning, except those of filler."""
        segmenter = self.segmenter.with_tokens(tokens)
        if segmenter.bpe == "sentencepiece" and not self.has_other_dictionaries:
            source = target = sentencepiece_dictionary(segmenter.model)
        else:
            source, target = (dictionary.extended(tokens) for dictionary in self.dictionaries)
        return replace(
            self, segmenter=segmenter, source_dictionary=source, target_dictionary=target
        )

    def to_files(self) -> dict[str, bytes]:
        manifest = {
            "format_version": FORMAT_VERSION,
            "source_lang": self.source_lang,
            "target_lang": self.target_lang,
            "bpe": self.segmenter.bpe,
            "moses": self.segmenter.moses,
            "lowercase": self.segmenter.lowercase,
            "source_prefix": self.source_prefix,
            "whole_words": self.segmenter.whole_words,
            "directions": self.directions,
            "spelled": self.spelled,
            "other_dictionaries": self.has_other_dictionaries,
        }
        files = {
            MANIFEST: f"{json.dumps(manifest, indent=2)}\n".encode(),
            dictionary_name(self.source_lang): self.source_dictionary.to_bytes(),
            dictionary_name(self.target_lang): self.target_dictionary.to_bytes(),
        }
        if self.segmenter.bpe in MODEL_FILES:
            files[MODEL_FILES[self.segmenter.bpe]] = self.segmenter.model
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "SubwordTokenizer":
        def content(name: str) -> bytes:
            if not files.get(name):
                raise UserError(f"the stored vocabulary lacks {name}. Copy the checkpoint again.")
            return files[name]

        def dictionary(lang: str) -> Dictionary:
            name = dictionary_name(lang)
            return Dictionary.parse(stream_lines(io.BytesIO(content(name)), name), name)

        manifest = parse_manifest(content(MANIFEST), MANIFEST)
        source, target, bpe = manifest["source_lang"], manifest["target_lang"], manifest["bpe"]
        model = content(MODEL_FILES[bpe]) if bpe in MODEL_FILES else b""
        return cls(
            source,
            target,
            dictionary(source),
            dictionary(target),
            Segmenter.from_manifest(manifest, model),
            manifest["source_prefix"],
            tuple(map(tuple, manifest["directions"])),
            manifest["spelled"],
        )


def dictionary_vocabulary(source_size: int, target_size: int) -> Vocabulary:
    """Return the vocabulary of fairseq's dictionaries: EOS ends both sides and starts decoding."""
    source, target = (SideVocabulary(size, (), (EOS,), PAD) for size in (source_size, target_size))
    return Vocabulary(source, target, start=EOS, end=EOS, pad=PAD, unknown=UNK)


def _to_ids(symbols: list[str], dictionary: Dictionary) -> np.ndarray:
    """Return the symbols' ids, followed by EOS."""
    find = dictionary.ids.get
    return np.array([*[find(symbol, UNK) for symbol in symbols], EOS], dtype=np.int64)


def _to_symbols(ids: Iterable[int], dictionary: Dictionary, unknown: str) -> list[str]:
    """Return the ids' symbols, without BOS, PAD and EOS."""
    kept = [token for token in map(int, ids) if token not in (BOS, PAD, EOS)]
    return [unknown if token == UNK else dictionary.symbols[token] for token in kept]
