"""A decoder-only model's tokenizer, whose source ids are the whole prompt."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from pipetrain.data.tokenizers.added_tokens import Additions
from pipetrain.data.tokenizers.characters import Alphabet, ReadableLine
from pipetrain.data.tokenizers.chat_template import (
    Turn,
    render_after_answer,
    render_turn,
    takes_language_codes,
)
from pipetrain.data.tokenizers.control_tokens import ControlledEncoder
from pipetrain.data.tokenizers.decoder_extending import add_new_subwords, add_requested_tokens
from pipetrain.data.tokenizers.hf_library import (
    SOURCE,
    TARGET,
    drops_bytes,
    find_unicode_form,
    load_library,
    refuse_detokenizing,
    refuse_subword_flags,
    token_ids,
    token_list,
)
from pipetrain.data.tokenizers.hf_splitters import library_splitter
from pipetrain.data.tokenizers.interface import (
    CorpusPrefix,
    Direction,
    SideVocabulary,
    TrainingText,
    UnicodeForm,
    UsedIds,
    Vocabulary,
    requested_tokens,
)
from pipetrain.data.tokenizers.languages import (
    contradicts,
    full_english_name,
    parse_codes,
    standard_code,
)
from pipetrain.data.tokenizers.pretrained import ModelTokens
from pipetrain.data.tokenizers.prompt_frame import PromptFrame
from pipetrain.data.tokenizers.prompts import (
    DEFAULT_PROMPT,
    LANGUAGE_FIELDS,
    fill_prompt,
    prompt_fields,
    read_prompt,
)
from pipetrain.data.tokenizers.splitters import Splitter
from pipetrain.data.tokenizers.subword_models import Subword, read_subwords
from pipetrain.data.tokenizers.trimming import trim
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

MANIFEST = "decoder_only.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("tokenizer.model", *TEMPLATE_FILES),
)
"""The files that the supported families' tokenizers read, and the model's two configs."""
# Every kind of line break and tab. Spaces of other widths, and those that do not break, are text.
_SPACES = re.compile(r"[^\S\xa0\u2000-\u200a\u202f\u205f\u3000]+")

Files = tuple[tuple[str, bytes], ...]


@dataclass(frozen=True)
class DecoderTokens(ModelTokens):
    """What a decoder-only model's configs say of its tokens."""

    other_ends: tuple[int, ...] = ()
    """The end tokens that the generation config lists after `end`."""


@dataclass(frozen=True)
class DecoderOnlyTokenizer:
    """A published model's files, with the prompt and the languages. See `Tokenizer`."""

    files: Files = field(repr=False)
    model: DecoderTokens
    source_lang: str = ""
    target_lang: str = ""
    prompt: str = DEFAULT_PROMPT
    """The instruction. A template that writes its own is given only the source."""
    names: tuple[tuple[str, str], ...] = ()
    """What the prompt calls the languages of --lang-codes, and those that it was fine-tuned on."""
    directions: tuple[Direction, ...] = ()
    """The directions that the model was fine-tuned in."""
    new_subwords: tuple[Subword, ...] = field(default=(), compare=False, repr=False)
    """The subwords of --new-subwords with their parts. The files hold the subwords themselves."""

    subword_method = "pretrained"
    subword_mark = dictionaries = None
    uses_moses = lowercases = reads_moses_escapes = False
    has_other_tasks = prefix_chooses_direction = False
    reads_letters = is_multilingual = True
    source_prefix = untagged_prefix = tag = ""
    added_tokens = ()

    @property
    def library(self) -> Any:
        """The tokenizer of `transformers`, which is shared and so must not be changed."""
        return load_library(self.files, Additions())

    @property
    def template(self) -> str | None:
        """The model's chat template, or None if it reads its prompt bare."""
        return _read_template(self.files)

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """The id of each token that steers the model, and stands for no text."""
        return self._encoder.controls

    @property
    def direction(self) -> Direction:
        return self.source_lang, self.target_lang

    @property
    def turn(self) -> Turn:
        """The text that the chat template puts around the instruction."""
        template = self.template
        return render_turn(self.library, template, self.language_names) if template else Turn()

    @property
    def instruction(self) -> tuple[str, str]:
        """The text of the user's message before the source, and after it."""
        if takes_language_codes(self.template):
            return "", ""
        names = dict(zip(LANGUAGE_FIELDS, self.language_names, strict=True))
        return fill_prompt(self.prompt, names)

    @property
    def language_names(self) -> Direction:
        """What the prompt calls the two languages: English names, or codes if it takes those."""
        names = dict(self.names)
        source, target = (names.get(lang) or self._name(lang) or lang for lang in self.direction)
        return source, target

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The sizes and the special ids, with the prompt of the present direction."""
        model, encoder, frame = self.model, self._encoder, _make_frame(self)
        template, names = self.template, self.language_names
        closing = render_after_answer(self.library, template, names) if template else ""
        closing_ids = encoder.encode(encoder.protect(closing))
        ends = [index for index in closing_ids if index in encoder.special][:1]
        if not ends and (eos := self.library.eos_token_id) is not None and eos < model.target_rows:
            ends = [eos]
        end, *other_ends = dict.fromkeys([*ends, model.end, *model.other_ends])
        return Vocabulary(
            source=SideVocabulary(model.source_rows, frame.before, frame.after, is_prompt=True),
            target=SideVocabulary(model.target_rows, (), (end,)),
            start=end if model.start is None else model.start,
            end=end,
            pad=model.pad,
            unknown=encoder.unknown,
            other_ends=tuple(other_ends),
        )

    def encode_source(self, line: str) -> np.ndarray:
        return np.array(_make_frame(self).encode(line), np.int64)

    def encode_target(self, line: str) -> np.ndarray:
        ids = self._encoder.encode(line) if line.strip() else []
        return self.vocabulary.target.add_special_ids(ids)

    def decode(
        self,
        ids: Iterable[int],
        *,
        remove_bpe: str | None = None,
        detok: str | None = None,
        unknown: str = "<unk>",
    ) -> str:
        """Return the model's answer on one line, without a thought that it began with."""
        encoder, tokens = self._encoder, [int(index) for index in ids]
        opening, closing = (encoder.controls.get(text) for text in ("<think>", "</think>"))
        while closing in tokens:
            tokens = tokens[tokens.index(closing) + 1 :]
        if opening in tokens:
            tokens = tokens[: tokens.index(opening)]
        text = encoder.decode(index for index in tokens if index != self.vocabulary.end)
        return self.postprocess(text, remove_bpe=remove_bpe, detok=detok)

    def decode_source(self, ids: Iterable[int]) -> str:
        """Return the source alone, from a prompt of any of the model's directions."""
        tokens, directions = [int(index) for index in ids], (self.direction, *self.directions)
        frames = (_make_frame(self.with_languages(*direction)) for direction in directions)
        frame = next((frame for frame in frames if frame.holds(tokens)), _make_frame(self))
        return self.postprocess(frame.decode(tokens))

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        refuse_detokenizing(remove_bpe, detok)
        return _SPACES.sub(" ", line).strip()

    def readable(self, line: str) -> ReadableLine:
        return self._alphabet.readable(line)

    def without_detokenizing(self, joins_subwords: bool) -> Self:
        return self

    @property
    def unicode_form(self) -> UnicodeForm | None:
        return find_unicode_form(self.encode_target)

    @property
    def fixed_tokens(self) -> list[str]:
        return [token for token in self.library.get_added_vocab() if len(token) > 1]

    def splitters(self) -> tuple[Splitter | None, Splitter | None]:
        splitter = library_splitter(self.library, SOURCE, self.model.source_rows)
        return splitter, splitter

    def token_lists(self) -> tuple[list[str | None], list[str | None]]:
        tokens = token_list(self.library, SOURCE, self.model.source_rows)
        return tokens, tokens

    def has_source_token(self, token: str) -> bool:
        return token in token_ids(self.library, SOURCE) and token not in self._encoder.controls

    def can_spell(self, text: str) -> bool:
        return not self._has_unknown(text)

    def same_vocabulary(self, other: object) -> bool:
        """Return whether `other` has the same files and prompt, and names languages alike."""
        if not isinstance(other, DecoderOnlyTokenizer):
            return False
        theirs = dict(other.names)
        same_names = all(theirs.get(lang, name) == name for lang, name in self.names)
        return (self.files, self.prompt) == (other.files, other.prompt) and same_names

    def same_tokens(self, other: object) -> bool:
        return isinstance(other, DecoderOnlyTokenizer) and (
            token_ids(self.library, SOURCE) == token_ids(other.library, SOURCE)
        )

    def new_ids(self, earlier: Self) -> tuple[list[int], list[int]]:
        if self.files == earlier.files:
            return [], []
        known, tokens = set(earlier.token_lists()[SOURCE]), self.token_lists()[SOURCE]
        new = [index for index, token in enumerate(tokens) if token and token not in known]
        return new, new

    @property
    def target_code(self) -> str:
        return self.target_lang

    @property
    def trained_languages(self) -> Sequence[str]:
        return list(dict.fromkeys(lang for direction in self.directions for lang in direction))

    @property
    def task_prefixes(self) -> dict[Direction, str]:
        return {}

    def usable_prefixes(self, is_fine_tuned: bool) -> set[str]:
        return set()

    def split_prefix(self, line: str) -> tuple[str, str]:
        return "", line

    def check_serves(self, direction: Direction, name: str) -> None:
        """Refuse a direction that the prompt could not ask the model for, or that is none."""
        target = direction[TARGET]
        self._refuse_one_language(direction, name)
        if direction in self.directions:
            return
        if not self._names_language(TARGET) and contradicts(target, self.target_lang):
            raise UserError(
                f"{name} translates into {self.target_lang}, and its prompt has no {{target_lang}} "
                f"that could ask for {target}. Leave -t out, or give another --prompt."
            )

    def with_languages(self, source: str, target: str) -> Self:
        return replace(self, source_lang=source, target_lang=target)

    def with_directions(self, directions: Sequence[Direction]) -> Self:
        """Keep the languages' present names, so that no later release changes a run's prompt."""
        names: dict[str, str] = {}
        for direction in directions:
            present = self.with_languages(*direction).language_names
            names |= dict(zip(direction, present, strict=True))
        return replace(
            self.with_languages(*directions[0]),
            names=tuple((dict(self.names) | names).items()),
            directions=tuple(dict.fromkeys(directions)),
        )

    def with_flags(self, data: DataConfig) -> Self:
        """Apply the flags, check that the prompt can name its languages, and log it."""
        tokenizer = self._apply_flags(data)
        for side, lang in enumerate(tokenizer.direction):
            if tokenizer._names_language(side):
                tokenizer._check_has_name(lang, ("-s", "-t")[side])
        for one, other in itertools.combinations(tokenizer.directions, 2):
            # Between a direction and its reverse, the source's language tells as much.
            sides = (SOURCE, TARGET) if one == other[::-1] else (TARGET,)
            if one[TARGET] != other[TARGET] and not any(map(tokenizer._names_language, sides)):
                raise UserError(
                    f"--prompt does not tell {one[TARGET]} and {other[TARGET]} apart, and the "
                    "model is trained to write both. Put {target_lang} into it."
                )
        _make_frame(tokenizer)
        if not takes_language_codes(self.template):
            log.info(f"each source goes into the prompt {'{source}'.join(tokenizer.instruction)!r}")
        return tokenizer

    def adapt_to_texts(self, texts: Sequence[TrainingText], data: DataConfig) -> Self:
        directions = [text.direction for text in texts]
        tokenizer = self._apply_flags(data)
        if data.prompt is None:
            self.check_serves(directions[0], "the model")
        return add_new_subwords(tokenizer.with_directions(directions), texts, data.new_subwords)

    def trimmed_to(self, used: UsedIds) -> "DecoderOnlyTokenizer":
        frames = (_make_frame(self.with_languages(*direction)) for direction in self.directions)
        return trim(self, used, [index for frame in frames for index in frame.probed_ids])

    def adapt_to_prefixes(self, prefixes: Sequence[CorpusPrefix], may_add_tokens: bool) -> Self:
        for _, prefix in prefixes:
            _refuse_prefix(prefix)
        return self

    def to_files(self) -> dict[str, bytes]:
        """Return the published files and a manifest of all other fields, by name."""
        manifest = {key: value for key, value in asdict(self).items() if key != "files"}
        return {**dict(self.files), MANIFEST: json.dumps(manifest, indent=2).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        stored = json.loads(files[MANIFEST])
        model = stored["model"] | {"other_ends": tuple(stored["model"]["other_ends"])}
        pairs = {key: tuple(map(tuple, stored[key])) for key in ("names", "directions")}
        stored["new_subwords"] = read_subwords(stored)
        published = tuple((name, files[name]) for name in TOKENIZER_FILES if name in files)
        return cls(published, **stored | pairs | {"model": DecoderTokens(**model)})

    @property
    def _encoder(self) -> ControlledEncoder:
        return _make_encoder(self.files, self.model)

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self._has_unknown)

    def _has_unknown(self, text: str) -> bool:
        """Return whether encoding the text gives the unknown token or loses a byte."""
        encoder = self._encoder
        return encoder.unknown in encoder.encode(text) or drops_bytes(self.library, text)

    def _name(self, lang: str) -> str | None:
        """Return what a prompt calls a language by default, if it has such a name."""
        find = standard_code if takes_language_codes(self.template) else full_english_name
        return find(lang)

    def _names_language(self, side: int) -> bool:
        """Return whether the model is told the source's language, or the target's."""
        is_field = LANGUAGE_FIELDS[side] in prompt_fields(self.prompt)
        return is_field or takes_language_codes(self.template)

    def _check_has_name(self, lang: str, flag: str) -> None:
        """Refuse a language that is missing, or that the model would not know by its code."""
        if not lang:
            raise UserError(
                f"the model's prompt names the languages, but {flag} is missing. Give both, as in "
                "-s de -t en."
            )
        if not (lang in dict(self.names) or self._name(lang)):
            raise UserError(
                f"found {flag} {lang}, but the prompt needs the language's English name, and none "
                f"is known. Correct it, or give the name with --lang-codes {lang}=NAME"
            )

    def _refuse_one_language(self, asked: Direction, name: str) -> None:
        """Refuse -s or -t alone if the run's language for the other side is the same one."""
        source, target = asked[SOURCE] or self.source_lang, asked[TARGET] or self.target_lang
        if all(asked) or not any(asked) or source != target or (source, target) in self.directions:
            return
        if not any(trained[TARGET] == asked[TARGET] for trained in self.directions):
            given, missing = ("-s", "-t") if asked[SOURCE] else ("-t", "-s")
            raise UserError(
                f"with {given} {source} alone, {name} would translate from {source} to {target}. "
                f"Give {missing} too."
            )

    def _apply_flags(self, data: DataConfig) -> Self:
        """Apply --prompt, --lang-codes and --add-tokens, and refuse the flags for other models."""
        refuse_subword_flags(data)
        _refuse_prefix(data.source_prefix)
        if data.prompt is not None and takes_language_codes(self.template):
            raise UserError(
                "this model's chat template writes its own instruction from -s and -t. "
                "Leave out --prompt."
            )
        names = dict(self.names)
        for lang, code in parse_codes(data.lang_codes or ()).items():
            is_code = takes_language_codes(self.template)
            names[lang] = code if is_code else full_english_name(code) or code.replace("_", " ")
        prompt = self.prompt if data.prompt is None else read_prompt(data.prompt)
        tokenizer = replace(self, prompt=prompt, names=tuple(names.items()))
        return add_requested_tokens(tokenizer, requested_tokens(data))


def _refuse_prefix(prefix: str | None) -> None:
    if prefix:
        raise UserError(
            "--source-prefix is for encoder-decoders. Give a decoder-only model the whole "
            f"instruction, as in --prompt {prefix + '{source}'!r}"
        )


@lru_cache(maxsize=4)
def _read_template(files: Files) -> str | None:
    """Return the tokenizer's default template, or else that of a model with a vision part."""
    template = load_library(files, Additions()).chat_template
    if not template and (content := dict(files).get("chat_template.json")):
        try:
            template = json.loads(content)["chat_template"]
        except (ValueError, LookupError, TypeError):
            raise UserError(
                "the model's chat_template.json is damaged. Copy or download it again."
            ) from None
    if isinstance(template, dict):
        template = template.get("default") or next(iter(template.values()))
    return template or None


@lru_cache(maxsize=4)
def _make_encoder(files: Files, model: DecoderTokens) -> ControlledEncoder:
    library, ends = load_library(files, Additions()), (model.end, *model.other_ends)
    if not hasattr(library, "backend_tokenizer"):
        raise UserError(
            f"the model's tokeniser is a {type(library).__name__}, which the tokenizers library "
            "does not run. Expected one with a tokenizer.json."
        )
    return ControlledEncoder(library, _read_template(files) or "", model.source_rows, ends)


@lru_cache(maxsize=256)
def _make_frame(tokenizer: DecoderOnlyTokenizer) -> PromptFrame:
    """Return the frame of the present direction. It is kept here, since tokenizers are pickled."""
    library, first_ids = tokenizer.library, []
    if not tokenizer.template and library("a")["input_ids"][0] == library.bos_token_id:
        first_ids = [library.bos_token_id]
    return PromptFrame(tokenizer._encoder, first_ids, tokenizer.turn, tokenizer.instruction)
