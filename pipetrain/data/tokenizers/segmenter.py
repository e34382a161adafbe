"""Between a line of text and its symbols: Moses for words, then a subword method."""

import functools
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipetrain.data.tokenizers.dictionary import SPECIALS
from pipetrain.data.tokenizers.merges import read_merges
from pipetrain.data.tokenizers.pieces import (
    BYTE_IDS,
    BYTES,
    extends,
    is_foreign,
    pieces_of_type,
    read_sentencepiece,
    sentencepiece_model,
    with_pieces,
)
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

_LONGEST_WORD = 1000  # subword-nmt's time grows faster than a word's length.
_MOST_CACHED_WORDS = 200_000
_LINE_BREAK = re.compile("[\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


@dataclass(frozen=True)
class Segmenter:
    """Plain data, the same for both languages. The libraries behind it load on first use."""

    bpe: str = "none"
    model: bytes = b""  # sentencepiece's model, or subword-nmt's merges
    moses: bool = False
    lowercase: bool = False
    whole_words: tuple[str, ...] = ()  # that are never split

    @classmethod
    def requested(cls, data: DataConfig, default: str) -> "Segmenter":
        """What the flags ask for. Without a model, sentencepiece has yet to learn one."""
        given = data.sentencepiece_model
        implied = "subword_nmt" if data.bpe_codes else given and "sentencepiece"
        bpe, model = data.bpe or implied or default, b""
        for flag, file, method, read in (
            ("--bpe-codes", data.bpe_codes, "subword_nmt", read_merges),
            ("--sentencepiece-model", given, "sentencepiece", read_sentencepiece),
        ):
            if file and bpe != method:
                raise UserError(f"{flag} needs --bpe {method}, but found --bpe {bpe}.")
            model = read(Path(file).expanduser()) if file else model
        symbols = tuple(dict.fromkeys(data.user_defined_symbols or ()))
        if reserved := [symbol for symbol in symbols if symbol in SPECIALS or symbol in BYTES]:
            raise UserError(
                f"--user-defined-symbols has {reserved[0]}, which every vocabulary keeps for "
                "itself. Choose another symbol."
            )
        found = cls(bpe, model, data.tokenizer == "moses", whole_words=symbols)
        found._check_are_words(symbols, "--user-defined-symbols")
        return found

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], model: bytes) -> "Segmenter":
        whole_words = tuple(manifest["whole_words"])
        return cls(manifest["bpe"], model, manifest["moses"], manifest["lowercase"], whole_words)

    @functools.cached_property
    def is_foreign(self) -> bool:
        """Its sentencepiece model was learned elsewhere, and normalises text in its own way."""
        return self.bpe == "sentencepiece" and bool(self.model) and is_foreign(self.model)

    @functools.cached_property
    def is_lossless(self) -> bool:
        """Whether it keeps spaces as they are, and spells in bytes what it has no piece for."""
        if self.bpe != "sentencepiece" or self.is_foreign:
            return False
        return not self.model or sentencepiece_model(self.model).is_byte(BYTE_IDS[0])

    def settled(self) -> "Segmenter":
        """A sentencepiece model holds the symbols that were asked for itself."""
        if self.bpe != "sentencepiece" or not self.whole_words:
            return self
        model = with_pieces(self.model, self.whole_words, also_known=True)
        return replace(self, model=model, whole_words=())

    def with_tokens(self, tokens: Sequence[str]) -> "Segmenter":
        """It never splits these. sentencepiece finds them inside words too."""
        self._check_are_words(tokens, "--add-tokens")
        if self.bpe != "sentencepiece":
            return replace(self, whole_words=tuple(dict.fromkeys([*self.whole_words, *tokens])))
        return replace(self, model=with_pieces(self.model, tokens, also_known=False))

    def splits(self, symbol: str) -> bool:
        if self.bpe == "sentencepiece":
            return symbol not in pieces_of_type(self.model, "USER_DEFINED")
        return self.bpe == "subword_nmt" and symbol not in self.whole_words

    def _check_are_words(self, tokens: Sequence[str], flag: str) -> None:
        for token in tokens:
            if self.words(token, "en") != [token]:
                raise UserError(
                    f"{flag} has {token!r}, but this tokeniser first makes that "
                    f"{' '.join(self.words(token, 'en'))!r}. Add a token that it leaves as it is."
                )

    def words(self, line: str, lang: str) -> list[str]:
        """The line as the subword method receives it."""
        if self.moses:
            line = moses_tokenize(line, lang, split_dashes=True)
        if self.lowercase:
            line = line.lower()
        if self.bpe == "sentencepiece":
            line = unicodedata.normalize("NFC", line)
        return line.split()

    def text(self, line: str, lang: str) -> str:
        """The line as sentencepiece receives it."""
        if self.moses:
            return " ".join(self.words(line, lang))
        if self.lowercase:
            line = line.lower()
        return self.one_line(line if self.is_foreign else unicodedata.normalize("NFC", line))

    def one_line(self, text: str) -> str:
        """Without anything that a reader could take for the end of a line."""
        if not (self.is_lossless or self.is_foreign) or text.isspace():
            return " ".join(text.split())
        return _LINE_BREAK.sub(" ", text).strip(" \t")

    def split(self, line: str, lang: str) -> list[str]:
        if self.bpe == "sentencepiece":
            return sentencepiece_model(self.model).encode(self.text(line, lang), out_type=str)
        words = self.words(line, lang)
        if self.bpe == "subword_nmt":
            merges = _merges(self.model)
            if len(merges.cache) > _MOST_CACHED_WORDS:
                merges.cache.clear()
            if len(line) > _LONGEST_WORD:
                words = [word if len(word) <= _LONGEST_WORD else "<unk>" for word in words]
            if self.whole_words:
                whole = self.whole_words
                return [
                    s for w in words for s in ([w] if w in whole else merges.segment_tokens([w]))
                ]
            return merges.segment_tokens(words)
        return words

    def join(self, symbols: list[str], lang: str) -> str:
        if self.bpe == "sentencepiece":
            spelled = b"".join(BYTES.get(symbol) or symbol.encode() for symbol in symbols)
            text = spelled.decode(errors="replace").replace("\u2581", " ")
        else:
            text = join_subwords(" ".join(symbols), self.bpe)
        return moses_detokenize(text, lang) if self.moses else text


def require_merges(segmenter: Segmenter) -> None:
    if segmenter.bpe == "subword_nmt" and not segmenter.model:
        raise UserError(
            "--bpe subword_nmt applies existing merges: add --bpe-codes FILE. "
            "For text that is segmented already, use --bpe none."
        )


def completed_by_flags(own: Segmenter, data: DataConfig) -> Segmenter:
    """Add the steps that the flags name and `own` lacks. Flags that contradict it are refused."""
    asked = Segmenter.requested(data, default=own.bpe)
    if own.bpe == "none" and (asked.model or asked.bpe == "subword_nmt"):
        require_merges(asked)
        words = tuple(dict.fromkeys([*own.whole_words, *asked.whole_words]))
        found = replace(own, bpe=asked.bpe, model=asked.model, whole_words=words).settled()
        return replace(found, moses=own.moses or asked.moses)
    if asked.bpe != own.bpe:
        other = ", or add the --sentencepiece-model that split its text" * (own.bpe == "none")
        raise UserError(
            f"found --bpe {asked.bpe}, but this vocabulary was made with --bpe {own.bpe}. "
            f"Leave the flag out{other}."
        )
    if data.bpe_codes and asked.model != own.model:
        raise UserError(
            f"--bpe-codes {data.bpe_codes} differs from the merges that this vocabulary was "
            "made with. Leave the flag out: they are stored with it."
        )
    if data.sentencepiece_model and not extends(own.model, asked.model):
        raise UserError(
            f"--sentencepiece-model {data.sentencepiece_model} differs from the model that this "
            "vocabulary was made with. Leave the flag out: that one is stored with it."
        )
    if asked.moses and not own.moses and own.bpe == "sentencepiece":
        raise UserError(
            "found --tokenizer moses, but this sentencepiece vocabulary was learned without "
            "it. Leave the flag out."
        )
    return replace(own, moses=own.moses or asked.moses)


def join_subwords(text: str, method: str) -> str:
    if method == "sentencepiece":
        return text.replace(" ", "").replace("\u2581", " ")
    if method in ("subword_nmt", "@@ ", "@@"):
        return f"{text} ".replace("@@ ", "").rstrip()
    if method == "none":
        return text
    raise UserError(f"--remove-bpe takes '@@ ', subword_nmt or sentencepiece, not {method!r}.")


def moses_tokenize(line: str, lang: str, *, split_dashes: bool) -> str:
    return _moses(lang)[0].tokenize(line, aggressive_dash_splits=split_dashes, return_str=True)


def moses_detokenize(text: str, lang: str) -> str:
    return _moses(lang)[1].detokenize(text.split())


@functools.lru_cache(maxsize=4)
def _merges(codes: bytes) -> Any:
    from subword_nmt.apply_bpe import BPE

    return BPE(io.StringIO(codes.decode()))


@functools.cache
def _moses(lang: str) -> tuple[Any, Any]:
    import sacremoses

    return sacremoses.MosesTokenizer(lang), sacremoses.MosesDetokenizer(lang)
