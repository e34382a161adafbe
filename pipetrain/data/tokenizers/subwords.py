"""pipetrain's own tokenizer, which is a segmenter and two dictionaries."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pipetrain.data.text import stream_lines
from pipetrain.data.tokenizers.characters import Alphabet, Readable
from pipetrain.data.tokenizers.coverage import alphabet_of, covering, lacking_characters
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD, UNK, Dictionary
from pipetrain.data.tokenizers.interface import (
    Direction,
    Side,
    TrainingText,
    UnicodeForm,
    Vocabulary,
    adds_characters,
    asked_tokens,
)
from pipetrain.data.tokenizers.languages import contradicts
from pipetrain.data.tokenizers.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    MODEL_FILES,
    dictionary_name,
    parse_manifest,
)
from pipetrain.data.tokenizers.pieces import BYTES, sentencepiece_dictionary
from pipetrain.data.tokenizers.segmenter import (
    Segmenter,
    completed_by_flags,
    join_subwords,
    moses_detokenize,
)
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig


@dataclass(frozen=True)
class SubwordTokenizer:
    source_lang: str
    target_lang: str
    source_dictionary: Dictionary
    target_dictionary: Dictionary
    segmenter: Segmenter = field(default_factory=Segmenter, repr=False)
    source_prefix: str = ""
    directions: tuple[Direction, ...] = ()
    """Those that the model has learned, if there are several."""
    spelled: str = ""
    """Characters without a token that the model was fine-tuned to read as bytes."""

    prefix_chooses_direction = False
    has_other_tasks = False

    @property
    def target_code(self) -> str:
        return self.target_lang

    @property
    def trained_languages(self) -> list[str]:
        directions = [(self.source_lang, self.target_lang), *self.directions]
        return [lang for direction in directions for lang in direction]

    @property
    def task_prefixes(self) -> dict[Direction, str]:
        direction = self.source_lang, self.target_lang
        return {direction: self.source_prefix} if self.source_prefix and all(direction) else {}

    def check_serves(self, direction: Direction, name: str) -> None:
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
        """It stands before each source, and tells the model which of its languages to write."""
        return f"<2{self.target_lang}>" if len(self._targets) > 1 else ""

    @property
    def _targets(self) -> list[str]:
        return list(dict.fromkeys(target for _, target in self.directions))

    @property
    def _tag_symbol(self) -> str:
        # With the mark of a word's start, it is one piece to other tools too.
        return "\u2581" * (self.segmenter.bpe == "sentencepiece") + self.tag

    @property
    def vocabulary(self) -> Vocabulary:
        found = dictionary_vocabulary(len(self.source_dictionary), len(self.target_dictionary))
        return replace(found, spelling=self._spelling)

    @cached_property
    def _spelling(self) -> range:
        sides = self.source_dictionary, self.target_dictionary
        first = sides[0].ids.get(next(iter(BYTES)), 0)
        in_a_row = all(side.symbols[first : first + len(BYTES)] == list(BYTES) for side in sides)
        spells = in_a_row and self.segmenter.bpe == "sentencepiece"
        return range(first, first + len(BYTES)) if spells else range(0)

    @cached_property
    def has_other_dictionaries(self) -> bool:
        """They do not list its sentencepiece model's pieces, as when fairseq has counted them."""
        if self.segmenter.bpe != "sentencepiece":
            return False
        pieces = sentencepiece_dictionary(self.segmenter.model)
        return not self.source_dictionary == self.target_dictionary == pieces

    @property
    def is_slow(self) -> bool:
        return self.segmenter.moses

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

    def token_lists(self) -> tuple[list[str], list[str]]:
        return self.source_dictionary.symbols, self.target_dictionary.symbols

    def has_source_token(self, token: str) -> bool:
        return token in self.source_dictionary.ids

    def can_spell(self, text: str) -> bool:
        sides = self.encode_source(text), self.encode_target(text)
        return not any(map(self.vocabulary.count_unknown, sides))

    def without_detokenizing(self, joins_subwords: bool) -> "SubwordTokenizer":
        if joins_subwords and self.segmenter.bpe != "none":
            return replace(self, segmenter=replace(self.segmenter, moses=False))
        return replace(self, segmenter=Segmenter())

    def readable(self, line: str) -> Readable:
        return self._source_alphabet.readable(line)

    @cached_property
    def _source_alphabet(self) -> Alphabet:
        return alphabet_of(self.segmenter, self.source_dictionary, self.source_lang, self.spelled)

    def split_prefix(self, line: str) -> tuple[str, str]:
        return "", line

    def encode_source(self, line: str) -> np.ndarray:
        if self.tag and line.strip():  # Moses would split it.
            symbols = [self._tag_symbol, *self.segmenter.split(line, self.source_lang)]
        else:
            line = self.source_prefix + line if line.strip() else line
            symbols = self.segmenter.split(line, self.source_lang)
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
        """One line of target text."""
        symbols = _to_symbols(ids, self.target_dictionary, unknown)
        if remove_bpe and self.segmenter.bpe == "none":  # Subwords are joined before words are.
            symbols = join_subwords(" ".join(symbols), remove_bpe).split()
        return self.postprocess(self.segmenter.join(symbols, self.target_lang), detok=detok)

    def decode_source(self, ids: Iterable[int]) -> str:
        symbols = _to_symbols(ids, self.source_dictionary, "<unk>")
        return self.segmenter.one_line(self.segmenter.join(symbols, self.source_lang))

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        """Undo what was done to target text before this tokenizer saw it, as `decode` does.

        A line of `Split.references()` goes through here before it is compared with `decode`'s.
        """
        if remove_bpe and self.segmenter.bpe == "none":
            line = join_subwords(line, remove_bpe)
        if detok == "moses" and not self.segmenter.moses:
            line = moses_detokenize(line, self.target_lang)
        return self.segmenter.one_line(line)

    def same_vocabulary(self, other: object) -> bool:
        return isinstance(other, SubwordTokenizer) and self.dictionaries == other.dictionaries

    same_tokens = same_vocabulary

    def new_ids(self, earlier: "SubwordTokenizer") -> tuple[list[int], list[int]]:
        return (
            self.source_dictionary.new_ids(earlier.source_dictionary),
            self.target_dictionary.new_ids(earlier.target_dictionary),
        )

    def with_languages(self, source: str, target: str) -> "SubwordTokenizer":
        if self.directions and target not in self._targets:
            raise UserError(
                f"the model translates into {' and '.join(self._targets)}, not into {target}. "
                "Name one of those with -t, or teach it another with data.corpora."
            )
        found = replace(self, source_lang=source, target_lang=target)
        return replace(found, source_prefix=f"{found.tag} ") if found.tag else found

    def with_directions(self, directions: Sequence[Direction]) -> "SubwordTokenizer":
        known = tuple(dict.fromkeys([*self.directions, *directions]))
        found = replace(self, directions=known if len(known) > 1 else ())
        if found.tag:
            tags = [found.with_languages(*direction)._tag_symbol for direction in known]
            own = found.segmenter  # The tags pass neither through Moses nor into lower case.
            bare = replace(found, segmenter=replace(own, moses=False, lowercase=False))
            found = bare._with_tokens(list(dict.fromkeys(tags)))
            own = replace(found.segmenter, moses=own.moses, lowercase=own.lowercase)
            found = replace(found, segmenter=own)
        return found.with_languages(*directions[0])

    def with_flags(self, data: DataConfig) -> "SubwordTokenizer":
        """With the steps of segmenting that the flags name and it lacks."""
        segmenter = completed_by_flags(self.segmenter, data)
        if data.lang_codes:
            raise UserError("--lang-codes is for a multilingual pretrained model. Leave it out.")
        if self.tag and data.source_prefix is not None:
            raise UserError(
                "a model of several target languages has a tag before each source, in the place "
                "of --source-prefix. Leave the flag out; -t picks the language."
            )
        prefix = self.source_prefix if data.source_prefix is None else data.source_prefix
        found = replace(self, segmenter=segmenter, source_prefix=prefix)
        if tokens := asked_tokens(data):
            found = found._with_tokens(tokens)
        for symbol in data.user_defined_symbols or ():
            known = symbol in found.source_dictionary.ids or symbol in found.target_dictionary.ids
            if found.segmenter.splits(symbol) or not known:
                raise UserError(
                    f"--user-defined-symbols has {symbol!r}, but this vocabulary was made without "
                    "it. Prepare the text again with the flag, or give --add-tokens to a model "
                    "that is fine-tuned."
                )
        return found

    def adapted_to(self, texts: Sequence[TrainingText], data: DataConfig) -> "SubwordTokenizer":
        tokenizer = self.with_flags(data)
        if tokenizer._spelling:
            sources = (line for text in texts for line in text.sources)
            spelled = lacking_characters(tokenizer._source_alphabet, sources).union(self.spelled)
            return replace(tokenizer, spelled="".join(sorted(spelled)))
        # A dictionary of whole words cannot spell, whatever letters it gets.
        if tokenizer.segmenter.bpe == "none" or not adds_characters(data):
            return tokenizer
        dictionaries = tokenizer.source_dictionary, tokenizer.target_dictionary
        segmenter, (source, target) = covering(tokenizer.segmenter, dictionaries, texts)
        return replace(
            tokenizer, segmenter=segmenter, source_dictionary=source, target_dictionary=target
        )

    def _with_tokens(self, tokens: Sequence[str]) -> "SubwordTokenizer":
        """Every id keeps its meaning, but for those that only filled a dictionary up."""
        segmenter = self.segmenter.with_tokens(tokens)
        if segmenter.bpe == "sentencepiece" and not self.has_other_dictionaries:
            source = target = sentencepiece_dictionary(segmenter.model)
        else:
            source, target = (
                d.extended(tokens) for d in (self.source_dictionary, self.target_dictionary)
            )
        return replace(
            self, segmenter=segmenter, source_dictionary=source, target_dictionary=target
        )

    def to_files(self) -> dict[str, bytes]:
        """By name, as they lie in a prepared folder and in a checkpoint."""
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
        def stored(name: str) -> bytes:
            if not files.get(name):
                raise UserError(f"the stored vocabulary lacks {name}. Copy the checkpoint again.")
            return files[name]

        def dictionary(lang: str) -> Dictionary:
            name = dictionary_name(lang)
            return Dictionary.parse(stream_lines(io.BytesIO(stored(name)), name), name)

        manifest = parse_manifest(stored(MANIFEST), MANIFEST)
        source, target, bpe = manifest["source_lang"], manifest["target_lang"], manifest["bpe"]
        model = stored(MODEL_FILES[bpe]) if bpe in MODEL_FILES else b""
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
    """As in fairseq, EOS ends both sides and starts the decoder."""
    source, target = (Side(size, (), (EOS,), PAD) for size in (source_size, target_size))
    return Vocabulary(source, target, start=EOS, end=EOS, pad=PAD, unknown=UNK)


def _to_ids(symbols: list[str], dictionary: Dictionary) -> np.ndarray:
    find = dictionary.ids.get
    return np.array([*[find(symbol, UNK) for symbol in symbols], EOS], dtype=np.int64)


def _to_symbols(ids: Iterable[int], dictionary: Dictionary, unknown: str) -> list[str]:
    kept = [token for token in map(int, ids) if token not in (BOS, PAD, EOS)]
    return [unknown if token == UNK else dictionary.symbols[token] for token in kept]
