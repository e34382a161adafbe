"""A Hugging Face model's tokenizer, run by `transformers` from files that are held in memory."""

import itertools
import json
import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.tokenizers.added_tokens import add_tokens, language_token
from pipetrain.data.tokenizers.characters import Alphabet, Readable
from pipetrain.data.tokenizers.interface import Direction, Side, Vocabulary
from pipetrain.data.tokenizers.languages import find_code
from pipetrain.errors import UserError
from pipetrain.extras import import_extra
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

MANIFEST = "pretrained.json"
FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "target_vocab.json"),
    *("merges.txt", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
"""Those that the supported families' tokenizers read, and the model's two configs."""


@dataclass(frozen=True)
class ModelTokens:
    """What the model's config says of its tokens."""

    source_rows: int
    target_rows: int
    """Of its embeddings, which may have more than the tokenizer has entries."""
    start: int | None
    """None for mBART, whose decoder starts from the last token of the target."""
    end: int
    pad: int
    first: int | None


@dataclass(frozen=True)
class PretrainedTokenizer:
    files: tuple[tuple[str, bytes], ...] = field(repr=False)
    model: ModelTokens
    source_lang: str = ""
    target_lang: str = ""
    codes: tuple[str, ...] = ()
    """As --lang-codes gives them."""
    prefix: str | None = None
    """None for the one that the model has for these languages, if any."""
    added_tokens: tuple[str, ...] = ()
    """In the order of their ids."""
    added_languages: tuple[str, ...] = ()
    """Those of the added tokens that are language codes."""
    serves_several: bool = False
    """It was fine-tuned in several directions."""

    is_slow = False

    @property
    def library(self) -> Any:
        """The tokenizer of `transformers`. It is shared, so it must not be changed."""
        return _load(self.files, self.added_tokens, self.added_languages)

    @property
    def is_multilingual(self) -> bool:
        return self.serves_several or bool(self._languages) or self._target_tag is not None

    @cached_property
    def language_codes(self) -> tuple[str, ...]:
        """The model's names for the source and the target, if it has language tokens."""
        if not self._languages:
            return ()
        if not (self.source_lang and self.target_lang):
            raise UserError("the model is multilingual. Name the two languages with -s and -t.")
        named, langs = _parse_codes(self.codes), (self.source_lang, self.target_lang)
        return tuple(find_code(lang, named.get(lang), list(self._languages)) for lang in langs)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        library, model = self.library, self.model
        # What the library puts around no text, with its own language where there is one.
        frame = library("")["input_ids"]
        languages = [self._languages[code] for code in self.language_codes]
        added = library.convert_tokens_to_ids(
            [self._token_of(t) if t in self.added_languages else t for t in self.added_tokens]
        )
        sides = []
        for index, rows in enumerate((model.source_rows, model.target_rows)):
            own = [t if t == model.end or not languages else languages[index] for t in frame]
            cut = own.index(model.end)
            sides.append(
                Side(max([rows, *(t + 1 for t in added)]), tuple(own[:cut]), tuple(own[cut:]))
            )
        source, target = sides
        start = target.after[-1] if model.start is None else model.start
        first = languages[1] if languages and start != languages[1] else model.first
        return Vocabulary(source, target, start, model.end, model.pad, library.unk_token_id, first)

    @cached_property
    def source_prefix(self) -> str:
        return self._own_prefix if self.prefix is None else self.prefix

    def readable(self, line: str) -> Readable:
        return self._source_alphabet.readable(line)

    @cached_property
    def _source_alphabet(self) -> Alphabet:
        return Alphabet(self._has_unknown_source)

    def _has_unknown_source(self, text: str) -> bool:
        return self.vocabulary.unknown in self._framed(self.vocabulary.source, text=text)

    def split_prefix(self, line: str) -> tuple[str, str]:
        prefix = self._own_prefix if line.startswith(self._own_prefix) else ""
        return prefix, line.removeprefix(prefix)

    def encode_source(self, line: str) -> np.ndarray:
        prefix = self.source_prefix
        if not line.strip():
            return self.vocabulary.source.framed([])
        if prefix == self._own_prefix and line.startswith(prefix):
            prefix = ""
        return self._framed(self.vocabulary.source, text=prefix + line)

    def encode_target(self, line: str) -> np.ndarray:
        # Marian has a model for each side. The multilingual ones would want a language set.
        side = "text" if self._languages else "text_target"
        return self._framed(self.vocabulary.target, **{side: line if line.strip() else ""})

    def decode(
        self,
        ids: Iterable[int],
        *,
        remove_bpe: str | None = None,
        detok: str | None = None,
        unknown: str = "<unk>",
    ) -> str:
        kept = [token for token in map(int, ids) if token not in self._silent]
        text = self.library.decode(kept, skip_special_tokens=True)
        return self.postprocess(text, remove_bpe=remove_bpe, detok=detok)

    def decode_source(self, ids: Iterable[int]) -> str:
        text = self.library.decode(list(ids), skip_special_tokens=True, use_source_tokenizer=True)
        return self.postprocess(text)

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        if remove_bpe or detok == "moses":
            raise UserError(
                "a pretrained model writes plain text. Leave out --remove-bpe and --detok."
            )
        return " ".join(line.split())

    def same_vocabulary(self, other: object) -> bool:
        return isinstance(other, PretrainedTokenizer) and (
            (self.files, self.added_tokens, self.added_languages)
            == (other.files, other.added_tokens, other.added_languages)
        )

    def new_ids(self, earlier: "PretrainedTokenizer") -> tuple[list[int], list[int]]:
        if self.same_vocabulary(earlier):
            return [], []
        # M2M-100 lists its languages only once tokens have been added.
        known = {*earlier.library.get_vocab().values(), *earlier._languages.values()}
        added = sorted(set(self.library.get_vocab().values()) - known)
        return added, added

    def with_languages(self, source: str, target: str) -> "PretrainedTokenizer":
        found = replace(self, source_lang=source, target_lang=target)
        if self.serves_several and self._own_prefix and not found._own_prefix:
            raise UserError(f"the model has no prefix for {source} to {target}. Check -s and -t.")
        return found

    def with_directions(self, directions: Sequence[Direction]) -> "PretrainedTokenizer":
        each = [self.with_languages(*direction) for direction in dict.fromkeys(directions)]
        for one, other in itertools.combinations(each, 2):
            pair = f"{one.target_lang} and {other.target_lang}"
            marks = {(own.source_prefix, own.vocabulary.target) for own in (one, other)}
            if one.target_lang != other.target_lang and len(marks) == 1:
                raise UserError(
                    f"this model has no token or prefix that tells {pair} apart. Fine-tune a "
                    "multilingual model, or one model for each target language."
                )
            if one.vocabulary.start != other.vocabulary.start:
                raise UserError(
                    f"this model's decoder starts from another token for each of {pair}, as "
                    "mBART-25's does, and one run cannot mix those. mBART-50 and NLLB can."
                )
        return replace(each[0], serves_several=self.serves_several or len(each) > 1)

    def with_flags(self, data: DataConfig) -> "PretrainedTokenizer":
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
        named = _parse_codes([*self.codes, *(data.lang_codes or [])])
        known = self.library.get_vocab() if data.add_tokens else {}
        asked = dict.fromkeys(data.add_tokens or [])
        languages = [t for t in asked if t in named.values() and t not in self._languages]
        new = [t for t in asked if t in languages or not (t in known or t in self._languages)]
        found = replace(
            self,
            codes=tuple(f"{lang}={code}" for lang, code in named.items()),
            prefix=self.prefix if data.source_prefix is None else data.source_prefix,
            added_tokens=(*self.added_tokens, *new),
            added_languages=(*self.added_languages, *languages),
        )
        if data.lang_codes and not found.is_multilingual:
            raise UserError("this model has no tokens for those languages. Leave out --lang-codes.")
        if new and getattr(self.library, "separate_vocabs", False):
            raise UserError(
                "--add-tokens is not implemented for a Marian model of two vocabularies."
            )
        if found.language_codes:
            log.info(f"languages: {' to '.join(found.language_codes)}")
        if found.source_prefix:
            log.info(f"each source gets the prefix {found.source_prefix!r}")
        return found

    def to_files(self) -> dict[str, bytes]:
        manifest = {key: value for key, value in asdict(self).items() if key != "files"}
        return {**dict(self.files), MANIFEST: json.dumps(manifest, indent=2).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "PretrainedTokenizer":
        manifest = json.loads(files[MANIFEST])
        stored: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in manifest.items()
        }
        own = tuple((name, files[name]) for name in FILES if name in files)
        stored["model"] = ModelTokens(**manifest["model"])
        return cls(own, **stored)

    def _framed(self, side: Side, **text: str) -> np.ndarray:
        ids = side.framed(
            self.library(**text, add_special_tokens=False, verbose=False)["input_ids"]
        )
        # A tokenizer may know tokens for which its model has no row, as bart-large-cnn's <mask>.
        return np.where(ids < side.size, ids, self.vocabulary.unknown)

    def _token_of(self, code: str) -> str:
        return language_token(self.library, code)

    @cached_property
    def _languages(self) -> dict[str, int]:
        """The id of each language's token."""
        library = self.library
        if not hasattr(library, "src_lang"):
            return {}
        codes = [
            *getattr(library, "lang_code_to_id", library.all_special_tokens),
            *self.added_languages,
        ]
        usual = {
            library.bos_token,
            library.eos_token,
            library.pad_token,
            library.unk_token,
            "<mask>",
        }
        ids = {code: library.convert_tokens_to_ids(self._token_of(code)) for code in codes}
        return {c: i for c, i in ids.items() if c not in usual and i != library.unk_token_id}

    @cached_property
    def _silent(self) -> frozenset[int]:
        """Languages, and rows that stand for no token."""
        library = self.library
        known = len(getattr(library, "target_encoder", None) or library)
        return frozenset([*self._languages.values(), *range(known, self.vocabulary.target.size)])

    @cached_property
    def _target_tag(self) -> str | None:
        """How MADLAD and Marian models are told which of their languages to write."""
        code = _parse_codes(self.codes).get(self.target_lang, self.target_lang)
        library = self.library
        if tags := getattr(library, "supported_language_codes", None):
            if not code:
                return None
            named = code if code != self.target_lang else None
            return f">>{find_code(self.target_lang, named, [tag[2:-2] for tag in tags])}<<"
        tag = f"<2{code}>"
        return tag if library.convert_tokens_to_ids(tag) != library.unk_token_id else None

    @cached_property
    def _own_prefix(self) -> str:
        if self.prefix is None and self._target_tag:
            return f"{self._target_tag} "
        config = json.loads(dict(self.files)["config.json"])
        return translation_task(config, self.source_lang, self.target_lang).get("prefix") or ""


def translation_task(
    config: dict[str, Any], source: str | None, target: str | None
) -> dict[str, Any]:
    """The prefix and the search that a model's config has for one direction, if any."""
    tasks = config.get("task_specific_params") or {}
    return tasks.get(f"translation_{source}_to_{target}") or {}


def _parse_codes(entries: Iterable[str]) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in entries]
    for lang, equals, code in pairs:
        if not (lang and code):
            raise UserError(f"--lang-codes has {lang}{equals}{code}; expected such as de=deu_Latn.")
    return {lang: code for lang, _, code in pairs}


@lru_cache(maxsize=4)
def _load(
    files: tuple[tuple[str, bytes], ...], tokens: tuple[str, ...], languages: tuple[str, ...]
) -> Any:
    transformers = import_extra("transformers", "huggingface")
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        for name, content in files:
            Path(folder, name).write_bytes(content)
        try:
            library = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Damaged files raise errors of almost any type.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"transformers cannot load the model's tokeniser: {reason}") from None
    add_tokens(library, tokens, languages)
    return library
