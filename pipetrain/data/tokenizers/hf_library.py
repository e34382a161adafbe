"""Loads a tokenizer of `transformers`, here called `library`, and hides how its families differ."""

import json
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.tokenizers.added_tokens import (
    Additions,
    add_tokens,
    language_token,
    sentencepiece_processors,
)
from pipetrain.data.tokenizers.characters import can_be_token
from pipetrain.data.tokenizers.interface import UnicodeForm
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.extras import import_extra

SOURCE, TARGET = 0, 1

LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_([A-Z][a-z]{3}|[A-Z]{2})")
"""A language code as NLLB and mBART write it."""
_UNASSIGNED = "\U0010ffff"


@lru_cache(maxsize=4)
def load_library(files: tuple[tuple[str, bytes], ...], additions: Additions) -> Any:
    """Load a tokenizer as pipetrain uses it: repaired, and with the tokens of fine-tuning."""
    library = open_tokenizer_files(dict(files))
    _repair_unknown_id(library)
    add_tokens(library, additions)
    return library


def open_tokenizer_files(files: Mapping[str, bytes]) -> Any:
    """Return what `AutoTokenizer` makes of these files' contents, which are given by name."""
    transformers = import_extra("transformers", "huggingface")
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Damaged files raise errors of almost any type.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"transformers cannot load the model's tokeniser: {reason}") from None


@lru_cache(maxsize=8)
def token_ids(library: Any, side: int) -> dict[str, int]:
    """Return the id of each token of one side. The result is shared, so it must not be changed."""
    if side == TARGET:
        return getattr(library, "target_encoder", None) or token_ids(library, SOURCE)
    # M2M-100's vocabulary omits its languages.
    return getattr(library, "lang_token_to_id", {}) | library.get_vocab()


def token_list(library: Any, side: int, size: int) -> list[str | None]:
    """Return the token of each of one side's `size` rows, with None for an unused row."""
    tokens = {index: token for token, index in token_ids(library, side).items()}
    tokens |= {index: token for token, index in getattr(library, "lang_token_to_id", {}).items()}
    return [tokens.get(index) for index in range(size)]


def language_ids(library: Any, named: Collection[str]) -> dict[str, int]:
    """Return the id for each language code of NLLB, mBART or M2M-100.

    A language that was added in transformers can be any kind of added token, and adding it can
    strike the others off the list of special tokens. An added token in `named` counts as a code.
    """
    if not hasattr(library, "src_lang"):
        return {}
    special, codes = library.all_special_tokens, list(getattr(library, "lang_code_to_id", ()))
    for token in [*special, *library.get_added_vocab()]:
        code = token.strip("_")
        is_word = token in special and re.fullmatch(r"[\w-]+", token)
        is_code = is_word or code != token or code in named or LANGUAGE_CODE.fullmatch(code)
        if is_code and language_token(library, code) == token:
            codes.append(code)
    ids = {code: library.convert_tokens_to_ids(language_token(library, code)) for code in codes}
    return {code: index for code, index in ids.items() if index != library.unk_token_id}


def refuse_subword_flags(data: DataConfig) -> None:
    """Refuse the flags that make or choose a vocabulary."""
    if data.bpe or data.bpe_codes or data.tokenizer or data.sentencepiece_model:
        raise UserError(
            "a pretrained model brings its own tokeniser. "
            "Leave out --bpe, --bpe-codes, --sentencepiece-model and --tokenizer."
        )
    if data.user_defined_symbols:
        raise UserError(
            "--user-defined-symbols is for a new vocabulary, but a pretrained model brings "
            "its own. Use --add-tokens."
        )


def refuse_detokenizing(remove_bpe: str | None, detok: str | None) -> None:
    """Refuse the flags that are for tokenised output."""
    if remove_bpe or detok == "moses":
        raise UserError("a pretrained model writes plain text. Leave out --remove-bpe and --detok.")


def find_unicode_form(encode: Callable[[str], np.ndarray]) -> UnicodeForm | None:
    """Return the form to which `encode` normalises text, found by encoding two spellings."""

    def encodes_alike(one: str, other: str) -> bool:
        return np.array_equal(encode(f"a{one}a"), encode(f"a{other}a"))

    if encodes_alike("\uff41", "a"):
        return "NFKC"
    return "NFC" if encodes_alike("e\u0301", "\xe9") else None


def decode_source_ids(library: Any, ids: list[int]) -> str:
    """Decode source ids as text, without special tokens."""
    if not getattr(library, "separate_vocabs", False):
        return library.decode(ids, skip_special_tokens=True, use_source_tokenizer=True)
    # Marian's `decode` looks every id up in the target's vocabulary.
    pieces, special = _source_pieces(library), library.all_special_ids
    return "".join(pieces[index] for index in ids if index not in special).replace("\u2581", " ")


@lru_cache(maxsize=4)
def _source_pieces(library: Any) -> dict[int, str]:
    """Return the token of each source id."""
    return {index: token for token, index in token_ids(library, SOURCE).items()}


def drops_bytes(library: Any, text: str) -> bool:
    """Return whether a byte-level vocabulary lacks a byte of the text, which leaves no <unk>."""
    return bool(_missing_bytes(library, text))


def missing_pieces(library: Any, side: int, text: str, lacks: Callable[[str], bool]) -> list[str]:
    """Return the pieces that the subword model needs in order to spell the text."""
    if pieces := _missing_bytes(library, text):
        return pieces
    if processors := sentencepiece_processors(library):
        text = processors[-1 if side == TARGET else 0].normalize(text).replace("\u2581", " ")
    elif _spells_by_characters(getattr(library, "backend_tokenizer", None)):
        normalizer = library.backend_tokenizer.normalizer
        text = normalizer.normalize_str(text) if normalizer else text
    else:
        return []
    return [character for character in text if can_be_token(character) and lacks(character)]


def _missing_bytes(library: Any, text: str) -> list[str]:
    """Return the byte symbols of the text that a byte-level vocabulary lacks."""
    backend = getattr(library, "backend_tokenizer", None)
    if backend is None or type(backend.pre_tokenizer).__name__ != "ByteLevel":
        return []
    symbols = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return [symbol for symbol in symbols if backend.token_to_id(symbol) is None]


def _spells_by_characters(backend: Any) -> bool:
    """Return whether one new piece for a character serves anywhere in a word."""
    kind = type(backend.model).__name__ if backend else None
    return kind == "Unigram" or (kind == "BPE" and not backend.model.end_of_word_suffix)


def _repair_unknown_id(library: Any) -> None:
    """Give unknown characters the id of <unk>. T5's tokenizer uses 2, which is MADLAD's end."""
    backend = getattr(library, "backend_tokenizer", None)
    if backend is None or type(backend.model).__name__ != "Unigram":
        return
    ids = [token.id for token in backend.model.tokenize(_UNASSIGNED)]
    if len(ids) == 1 and library.unk_token_id not in (None, ids[0]):
        state = json.loads(backend.to_str())
        if library.unk_token_id < len(state["model"]["vocab"]):
            state["model"]["unk_id"] = library.unk_token_id
            backend.model = type(backend).from_str(json.dumps(state)).model
