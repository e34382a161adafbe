"""Splits a line into symbols and joins them again: Moses for words, then a subword method."""

import functools
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipetrain.data.tokenizers.dictionary import SPECIALS
from pipetrain.data.tokenizers.merges import read_merges
from pipetrain.data.tokenizers.pieces import (
    BYTE_IDS,
    BYTES,
    is_extension_of,
    is_foreign,
    pieces_of_type,
    read_sentencepiece,
    sentencepiece_processor,
    with_pieces,
)
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home

_LONGEST_WORD = 1000  # subword-nmt's time grows faster than a word's length.
_MOST_CACHED_WORDS = 200_000
LINE_BREAK = re.compile("[\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


@dataclass(frozen=True)
class Segmenter:
    """The steps between text and symbols, for both languages. Libraries load on first use."""

    bpe: str = "none"
    model: bytes = b""  # sentencepiece's model, or subword-nmt's merges
    moses: bool = False
    lowercase: bool = False
    whole_words: tuple[str, ...] = ()  # words that are never split

    @classmethod
    def from_flags(cls, data: DataConfig, default: str) -> "Segmenter":
        """Return the segmenter that the flags ask for, with the method `default` if they name none.

        If it has sentencepiece and no model, the model has yet to be learned.
        """
        if data.bpe_codes:
            default = "subword_nmt"
        elif data.sentencepiece_model:
            default = "sentencepiece"
        bpe, model = data.bpe or default, b""
        for flag, file, method, read in (
            ("--bpe-codes", data.bpe_codes, "subword_nmt", read_merges),
            (
                "--sentencepiece-model",
                data.sentencepiece_model,
                "sentencepiece",
                read_sentencepiece,
            ),
        ):
            if file and bpe != method:
                raise UserError(f"{flag} needs --bpe {method}, but found --bpe {bpe}.")
            if file:
                model = read(expand_home(file))
        symbols = tuple(dict.fromkeys(data.user_defined_symbols or ()))
        if reserved := [symbol for symbol in symbols if symbol in SPECIALS or symbol in BYTES]:
            raise UserError(
                f"--user-defined-symbols has {reserved[0]}, which every vocabulary keeps for "
                "itself. Choose another symbol."
            )
        segmenter = cls(bpe, model, data.tokenizer == "moses", whole_words=symbols)
        segmenter._check_are_words(symbols, "--user-defined-symbols")
        return segmenter

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], model: bytes) -> "Segmenter":
        """Return a stored segmenter, from its parsed manifest and the bytes of its model."""
        whole_words = tuple(manifest["whole_words"])
        return cls(manifest["bpe"], model, manifest["moses"], manifest["lowercase"], whole_words)

    @functools.cached_property
    def is_foreign(self) -> bool:
        """Whether its sentencepiece model was learned elsewhere, and normalises text its way."""
        return self.bpe == "sentencepiece" and bool(self.model) and is_foreign(self.model)

    @functools.cached_property
    def is_lossless(self) -> bool:
        """Whether it keeps spaces as they are, and spells in bytes what it has no piece for."""
        if self.bpe != "sentencepiece" or self.is_foreign:
            return False
        return not self.model or sentencepiece_processor(self.model).is_byte(BYTE_IDS[0])

    def with_words_as_pieces(self) -> "Segmenter":
        """Return a copy whose sentencepiece model, if it has one, holds `whole_words` itself."""
        if self.bpe != "sentencepiece" or not self.whole_words:
            return self
        model = with_pieces(self.model, self.whole_words, also_known=True)
        return replace(self, model=model, whole_words=())

    def with_tokens(self, tokens: Sequence[str]) -> "Segmenter":
        """Return a copy that never splits the tokens. sentencepiece finds them in words too."""
        self._check_are_words(tokens, "--add-tokens")
        if self.bpe != "sentencepiece":
            return replace(self, whole_words=tuple(dict.fromkeys([*self.whole_words, *tokens])))
        return replace(self, model=with_pieces(self.model, tokens, also_known=False))

    def splits(self, symbol: str) -> bool:
        """Return whether the subword method is free to split the symbol."""
        if self.bpe == "sentencepiece":
            return symbol not in pieces_of_type(self.model, "USER_DEFINED")
        return self.bpe == "subword_nmt" and symbol not in self.whole_words

    def fixed_tokens(self) -> list[str]:
        """Return the symbols of several characters that are never split."""
        pieces = pieces_of_type(self.model, "USER_DEFINED") if self.bpe == "sentencepiece" else []
        return [symbol for symbol in (*self.whole_words, *pieces) if len(symbol) > 1]

    def _check_are_words(self, tokens: Sequence[str], flag: str) -> None:
        """Refuse tokens that Moses, lower case or normalising would change."""
        for token in tokens:
            if self.words(token, "en") != [token]:
                raise UserError(
                    f"{flag} has {token!r}, but this tokeniser first makes that "
                    f"{' '.join(self.words(token, 'en'))!r}. Add a token that it leaves as it is."
                )

    def words(self, line: str, lang: str) -> list[str]:
        """Return the words of a line after Moses, lower case and normalising."""
        if self.moses:
            line = moses_tokenize(line, lang, split_dashes=True)
        if self.lowercase:
            line = line.lower()
        if self.bpe == "sentencepiece":
            line = unicodedata.normalize("NFC", line)
        return line.split()

    def text(self, line: str, lang: str) -> str:
        """Return the line as sentencepiece receives it."""
        if self.moses:
            return " ".join(self.words(line, lang))
        if self.lowercase:
            line = line.lower()
        return self.to_one_line(line if self.is_foreign else unicodedata.normalize("NFC", line))

    def to_one_line(self, text: str) -> str:
        """Replace line breaks by spaces, and collapse spaces unless the model keeps them."""
        if not (self.is_lossless or self.is_foreign) or text.isspace():
            return " ".join(text.split())
        return LINE_BREAK.sub(" ", text).strip(" \t")

    def split(self, line: str, lang: str) -> list[str]:
        """Return the symbols of a line."""
        if self.bpe == "sentencepiece":
            return sentencepiece_processor(self.model).encode(self.text(line, lang), out_type=str)
        words = self.words(line, lang)
        if self.bpe == "subword_nmt":
            merges = load_merges(self.model)
            if len(merges.cache) > _MOST_CACHED_WORDS:
                merges.cache.clear()
            if len(line) > _LONGEST_WORD:
                words = [word if len(word) <= _LONGEST_WORD else "<unk>" for word in words]
            if not self.whole_words:
                return merges.segment_tokens(words)
            symbols: list[str] = []
            for word in words:
                symbols += [word] if word in self.whole_words else merges.segment_tokens([word])
            return symbols
        return words

    def join(self, symbols: list[str], lang: str) -> str:
        """Return the text that the symbols spell."""
        if self.bpe == "sentencepiece":
            spelled = b"".join(BYTES.get(symbol) or symbol.encode() for symbol in symbols)
            text = spelled.decode(errors="replace").replace("\u2581", " ")
        else:
            text = join_subwords(" ".join(symbols), self.bpe)
        return moses_detokenize(text, lang) if self.moses else text


def require_merges(segmenter: Segmenter) -> None:
    """Refuse --bpe subword_nmt without --bpe-codes."""
    if segmenter.bpe == "subword_nmt" and not segmenter.model:
        raise UserError(
            "--bpe subword_nmt applies existing merges: add --bpe-codes FILE. "
            "For text that is segmented already, use --bpe none."
        )


def apply_segmenter_flags(stored: Segmenter, data: DataConfig) -> Segmenter:
    """Add the steps that the flags name and `stored` lacks, and refuse contradicting flags."""
    asked = Segmenter.from_flags(data, default=stored.bpe)
    if stored.bpe == "none" and (asked.model or asked.bpe == "subword_nmt"):
        require_merges(asked)
        words = tuple(dict.fromkeys([*stored.whole_words, *asked.whole_words]))
        completed = replace(stored, bpe=asked.bpe, model=asked.model, whole_words=words)
        return replace(completed.with_words_as_pieces(), moses=stored.moses or asked.moses)
    if asked.bpe != stored.bpe:
        alternative = ", or add the --sentencepiece-model that split its text"
        raise UserError(
            f"found --bpe {asked.bpe}, but this vocabulary was made with --bpe {stored.bpe}. "
            f"Leave the flag out{alternative if stored.bpe == 'none' else ''}."
        )
    if data.bpe_codes and asked.model != stored.model:
        raise UserError(
            f"--bpe-codes {data.bpe_codes} differs from the merges that this vocabulary was "
            "made with. Leave the flag out: they are stored with it."
        )
    if data.sentencepiece_model and not is_extension_of(stored.model, asked.model):
        raise UserError(
            f"--sentencepiece-model {data.sentencepiece_model} differs from the model that this "
            "vocabulary was made with. Leave the flag out: that one is stored with it."
        )
    if asked.moses and not stored.moses and stored.bpe == "sentencepiece":
        raise UserError(
            "found --tokenizer moses, but this sentencepiece vocabulary was learned without "
            "it. Leave the flag out."
        )
    return replace(stored, moses=stored.moses or asked.moses)


def join_subwords(text: str, method: str) -> str:
    """Undo the splitting into subwords. `method` is a value of --bpe or --remove-bpe."""
    if method == "sentencepiece":
        return text.replace(" ", "").replace("\u2581", " ")
    if method in ("subword_nmt", "@@ ", "@@"):
        return f"{text} ".replace("@@ ", "").rstrip()
    if method == "none":
        return text
    raise UserError(f"--remove-bpe takes '@@ ', subword_nmt or sentencepiece, not {method!r}.")


def moses_tokenize(line: str, lang: str, *, split_dashes: bool) -> str:
    return _load_moses(lang)[0].tokenize(line, aggressive_dash_splits=split_dashes, return_str=True)


def moses_detokenize(text: str, lang: str) -> str:
    return _load_moses(lang)[1].detokenize(text.split())


@functools.lru_cache(maxsize=4)
def load_merges(codes: bytes) -> Any:
    """Return subword-nmt's segmenter for the merges."""
    from subword_nmt.apply_bpe import BPE

    return BPE(io.StringIO(codes.decode()))


@functools.cache
def _load_moses(lang: str) -> tuple[Any, Any]:
    """Return Moses's tokenizer and detokenizer for a language."""
    import sacremoses

    return sacremoses.MosesTokenizer(lang), sacremoses.MosesDetokenizer(lang)
