"""A Hugging Face model's tokenizer, run by `transformers` from files that are held in memory."""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipetrain.data.tokenizers.added_tokens import Additions, language_token
from pipetrain.data.tokenizers.characters import Alphabet, ReadableLine
from pipetrain.data.tokenizers.directions import (
    check_can_mix,
    check_direction,
    find_language_codes,
    published_languages,
)
from pipetrain.data.tokenizers.extending import (
    add_direction_prefix,
    add_missing_tokens,
    add_new_subwords,
    add_text_characters,
    learn_corpus_prefixes,
)
from pipetrain.data.tokenizers.hf_library import (
    SOURCE,
    TARGET,
    decode_source_ids,
    drops_bytes,
    find_unicode_form,
    language_ids,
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
    may_add_characters,
    requested_tokens,
)
from pipetrain.data.tokenizers.languages import contradicts, parse_codes
from pipetrain.data.tokenizers.prefixes import ANY_SOURCE, Prefixes, read_prefixes
from pipetrain.data.tokenizers.prompts import refuse_prompt
from pipetrain.data.tokenizers.splitters import Splitter
from pipetrain.data.tokenizers.subword_models import Subword, read_subwords
from pipetrain.data.tokenizers.trimming import trim
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

MANIFEST = "pretrained.json"
TOKENIZER_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "target_vocab.json"),
    *("merges.txt", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
"""The files that the supported families' tokenizers read, and the model's two configs."""


@dataclass(frozen=True)
class ModelTokens:
    """What the model's config says of its tokens."""

    source_rows: int
    target_rows: int
    """The rows of its embeddings, which may be more than the tokenizer has entries."""
    start: int | None
    """The decoder's first input. None for mBART, which starts from the target's last token."""
    end: int
    pad: int
    first: int | None
    """The token with which every translation must begin."""


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A published model's files, and what fine-tuning has added to them. See `Tokenizer`."""

    files: tuple[tuple[str, bytes], ...] = field(repr=False)
    model: ModelTokens
    source_lang: str = ""
    target_lang: str = ""
    codes: tuple[str, ...] = ()
    """The entries of --lang-codes."""
    prefix: str | None = None
    """The text of --source-prefix. None stands for the model's prefix for these languages."""
    added_tokens: tuple[str, ...] = ()
    added_languages: tuple[str, ...] = ()
    added_pieces: tuple[str, ...] = ()
    new_subwords: tuple[Subword, ...] = ()
    """`Additions` explains the four fields of added tokens."""
    serves_several: bool = False
    """Whether the model was fine-tuned in several directions."""
    learned: tuple[tuple[str, str, str], ...] = ()
    """The source, target and prefix of each direction that is new through fine-tuning."""

    subword_method = "pretrained"
    subword_mark = dictionaries = prompt = None
    uses_moses = lowercases = reads_moses_escapes = False
    reads_letters = prefix_chooses_direction = True
    tag = ""

    @cached_property
    def _additions(self) -> Additions:
        return Additions(
            self.added_tokens, self.added_languages, self.added_pieces, self.new_subwords
        )

    @property
    def library(self) -> Any:
        """The tokenizer of `transformers`, which is shared and so must not be changed."""
        return load_library(self.files, self._additions)

    @property
    def is_multilingual(self) -> bool:
        """Whether it has language tokens or tags, or was fine-tuned in several directions."""
        uses_tags = self.prefix is None and bool(self.prefixes.tags)
        return self.serves_several or bool(self.languages) or uses_tags

    @cached_property
    def language_codes(self) -> tuple[str, ...]:
        """The model's names for the source and the target, if it has language tokens."""
        return find_language_codes(self)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The sizes and the special ids, with the language tokens of the present direction."""
        library, model = self.library, self.model
        # What the library puts around no text, with its own language where there is one.
        frame = library("")["input_ids"]
        languages = [self.languages[code] for code in self.language_codes]
        sides = []
        for side, size in enumerate(self.sizes):
            ids = [t if t == model.end or not languages else languages[side] for t in frame]
            cut = ids.index(model.end)
            sides.append(SideVocabulary(size, tuple(ids[:cut]), tuple(ids[cut:])))
        source, target = sides
        start = target.after[-1] if model.start is None else model.start
        first = languages[1] if languages and start != languages[1] else model.first
        return Vocabulary(source, target, start, model.end, model.pad, library.unk_token_id, first)

    @property
    def source_prefix(self) -> str:
        return self.needed_prefix or ""

    @property
    def untagged_prefix(self) -> str:
        return self.source_prefix

    @property
    def target_code(self) -> str:
        return self.language_codes[TARGET] if self.language_codes else self.target_lang

    @property
    def trained_languages(self) -> Sequence[str]:
        """The two languages, or none for a multilingual model, which finds its own codes."""
        return () if self.is_multilingual else self.direction

    @property
    def task_prefixes(self) -> dict[Direction, str]:
        prefixes = {(s, t): prefix for s, t, prefix in self.learned if s != ANY_SOURCE}
        has_task = bool(self.prefixes.tasks) and self.needed_prefix is not None
        if all(self.direction) and (self.source_prefix or has_task):
            prefixes[self.direction] = self.source_prefix
        return prefixes

    @property
    def has_other_tasks(self) -> bool:
        return bool(self.prefixes.other_tasks)

    def check_serves(self, direction: Direction, name: str) -> None:
        """Refuse another target language if no token or prefix could ask the model for it."""
        target, prefixes = direction[TARGET], self.prefixes
        has_prefixes = self.prefix is None and (prefixes.tags or any(prefixes.tasks.values()))
        if not (self.languages or has_prefixes) and contradicts(target, self.target_lang):
            raise UserError(
                f"{name} translates into {self.target_lang}, not into {target}. Leave -t out."
            )

    @property
    def unicode_form(self) -> UnicodeForm | None:
        return find_unicode_form(self.encode_target)

    @property
    def fixed_tokens(self) -> list[str]:
        added = [*self.added_tokens, *self.library.get_added_vocab()]
        pieces = {*self.added_pieces, *(subword.text for subword in self.new_subwords)}
        return [token for token in added if len(token) > 1 and token not in pieces]

    def splitters(self) -> tuple[Splitter | None, Splitter | None]:
        source, target = (library_splitter(self.library, *side) for side in enumerate(self.sizes))
        return source, target

    def token_lists(self) -> tuple[list[str | None], list[str | None]]:
        source, target = (token_list(self.library, s, size) for s, size in enumerate(self.sizes))
        return source, target

    def has_source_token(self, token: str) -> bool:
        return self.library.convert_tokens_to_ids(token) not in (None, self.vocabulary.unknown)

    def can_spell(self, text: str) -> bool:
        return not self.vocabulary.count_unknown(self.encode_target(text))

    def without_detokenizing(self, joins_subwords: bool) -> "PretrainedTokenizer":
        return self  # transformers decodes only to plain text.

    def readable(self, line: str) -> ReadableLine:
        return self.alphabets[SOURCE].readable(line)

    def usable_prefixes(self, is_fine_tuned: bool) -> set[str]:
        prefixes = {f"{tag} " for tag in self.prefixes.tags.values()}
        if self.serves_several or not is_fine_tuned:
            prefixes |= {*self.prefixes.tasks.values(), *self.prefixes.other_tasks}
        return prefixes

    def split_prefix(self, line: str) -> tuple[str, str]:
        carried = self.prefixes.prefix_of_line(line, any_task=not self.needed_prefix)
        if self.prefix and carried != self.prefix:  # --source-prefix outranks the line.
            carried = ""
        return carried, line[len(carried) :]

    def encode_source(self, line: str) -> np.ndarray:
        """Encode a line after its tag or task, which -t gives unless the line has its own."""
        side = self.vocabulary.source
        if not line.strip():
            return side.add_special_ids([])
        carried, text = self.split_prefix(line)
        if (prefix := carried or self.needed_prefix) is None:
            raise UserError(self.prefixes.why_not_found(self.direction, self.named_codes))
        return side.add_special_ids(self._encode_text(SOURCE, prefix + self.readable(text).text))

    def encode_target(self, line: str) -> np.ndarray:
        ids = self._encode_text(TARGET, line) if line.strip() else []
        return self.vocabulary.target.add_special_ids(ids)

    def decode(
        self,
        ids: Iterable[int],
        *,
        remove_bpe: str | None = None,
        detok: str | None = None,
        unknown: str = "<unk>",
    ) -> str:
        kept = [token for token in map(int, ids) if token not in self._skipped_ids]
        text = self.library.decode(kept, skip_special_tokens=True)
        return self.postprocess(text, remove_bpe=remove_bpe, detok=detok)

    def decode_source(self, ids: Iterable[int]) -> str:
        kept = [token for token in map(int, ids) if token not in self.languages.values()]
        return self.postprocess(decode_source_ids(self.library, kept))

    def postprocess(
        self, line: str, *, remove_bpe: str | None = None, detok: str | None = None
    ) -> str:
        """Collapse a line's spaces, and refuse the flags that are for tokenised text."""
        refuse_detokenizing(remove_bpe, detok)
        return " ".join(line.split())

    def same_vocabulary(self, other: object) -> bool:
        return isinstance(other, PretrainedTokenizer) and (
            (self.files, self._additions) == (other.files, other._additions)
        )

    def same_tokens(self, other: object) -> bool:
        """Return whether `other` has the same tokens, as two sizes of a model do in other files."""
        return self.same_vocabulary(other) or (
            isinstance(other, PretrainedTokenizer)
            and all(
                token_ids(self.library, side) == token_ids(other.library, side)
                for side in (SOURCE, TARGET)
            )
        )

    def new_ids(self, earlier: "PretrainedTokenizer") -> tuple[list[int], list[int]]:
        if self.same_vocabulary(earlier):
            return [], []

        def used(tokenizer: PretrainedTokenizer, side: int) -> set[int]:
            """Return the ids of one side that have both a token and a row."""
            ids = token_ids(tokenizer.library, side).values()
            return {index for index in ids if index < tokenizer.sizes[side]}

        source, target = (sorted(used(self, s) - used(earlier, s)) for s in (SOURCE, TARGET))
        return source, target

    def with_languages(self, source: str, target: str) -> "PretrainedTokenizer":
        return replace(self, source_lang=source, target_lang=target)

    def with_directions(self, directions: Sequence[Direction]) -> "PretrainedTokenizer":
        """Return the tokenizer for the first direction, if one run can train them all."""
        tokenizers = [self.with_languages(*direction) for direction in dict.fromkeys(directions)]
        check_can_mix(tokenizers)
        return replace(tokenizers[0], serves_several=self.serves_several or len(tokenizers) > 1)

    def with_flags(self, data: DataConfig) -> "PretrainedTokenizer":
        """Apply the flags, check the direction, and log the codes and the prefix that result."""
        tokenizer = self._apply_flags(data)
        check_direction(tokenizer)
        if tokenizer.language_codes:
            log.info(f"languages: {' to '.join(tokenizer.language_codes)}")
        if tokenizer.source_prefix:
            log.info(f"each source gets the prefix {tokenizer.source_prefix!r}")
        return tokenizer

    def adapt_to_texts(
        self, texts: Sequence[TrainingText], data: DataConfig
    ) -> "PretrainedTokenizer":
        directions = list(dict.fromkeys(text.direction for text in texts))
        # A --source-prefix of an earlier run may name another language.
        is_stale = any(contradicts(target, self.target_lang) for _, target in directions)
        tokenizer = (replace(self, prefix=None) if is_stale else self)._apply_flags(data)
        several, may_add = len({target for _, target in directions}) > 1, may_add_characters(data)
        for direction in directions:
            tokenizer = add_direction_prefix(tokenizer.with_languages(*direction), several, may_add)
        tokenizer = tokenizer.with_languages(*directions[0])
        if may_add:
            tokenizer = add_text_characters(tokenizer, texts)
        return add_new_subwords(tokenizer, texts, data.new_subwords)

    def trimmed_to(self, used: UsedIds) -> "PretrainedTokenizer":
        prefixes = {*self.usable_prefixes(is_fine_tuned=False), self.prefix or ""}
        return trim(self, used, [i for text in prefixes for i in self._encode_text(SOURCE, text)])

    def adapt_to_prefixes(
        self, prefixes: Sequence[CorpusPrefix], may_add_tokens: bool
    ) -> "PretrainedTokenizer":
        return learn_corpus_prefixes(self, prefixes)

    def to_files(self) -> dict[str, bytes]:
        """Return the published files and a manifest of all other fields, by name."""
        manifest = {key: value for key, value in asdict(self).items() if key != "files"}
        return {**dict(self.files), MANIFEST: json.dumps(manifest, indent=2).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "PretrainedTokenizer":
        manifest = json.loads(files[MANIFEST])
        stored: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in manifest.items()
        }
        stored |= {"model": ModelTokens(**manifest["model"]), "learned": ()}
        stored["new_subwords"] = read_subwords(manifest)
        published = tuple((name, files[name]) for name in TOKENIZER_FILES if name in files)
        tokenizer = cls(published, **stored)
        return replace(tokenizer, learned=_upgrade_learned(manifest, tokenizer))

    def _encode_text(self, side: int, text: str) -> list[int]:
        """Return the ids of one side's text, without special tokens around them."""
        # Marian has a model for each side. The multilingual ones would want a language set.
        key = "text_target" if side == TARGET and not self.languages else "text"
        library, size = self.library, self.sizes[side]
        ids = library(**{key: text}, add_special_tokens=False, verbose=False)["input_ids"]
        # A tokenizer may know tokens for which its model has no row, as bart-large-cnn's <mask>.
        return [index if index < size else library.unk_token_id for index in ids]

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The rows of the two embeddings, with room for the added tokens."""
        sizes, library = [self.model.source_rows, self.model.target_rows], self.library
        for token, side in itertools.product(self.added_tokens, (SOURCE, TARGET)):
            text = language_token(library, token) if token in self.added_languages else token
            sizes[side] = max(sizes[side], token_ids(library, side).get(text, 0) + 1)
        return sizes[SOURCE], sizes[TARGET]

    @cached_property
    def _skipped_ids(self) -> frozenset[int]:
        """The ids that decoding leaves out: languages, and rows that stand for no token."""
        known = max(token_ids(self.library, TARGET).values()) + 1
        return frozenset([*self.languages.values(), *range(known, self.sizes[TARGET])])

    @cached_property
    def alphabets(self) -> list[Alphabet]:
        """The characters that the source and the target can spell."""
        return [Alphabet(partial(self._has_unknown, side)) for side in (SOURCE, TARGET)]

    def _has_unknown(self, side: int, text: str) -> bool:
        """Return whether encoding the text gives <unk> or loses a byte."""
        ids = self._encode_text(side, text)
        return self.library.unk_token_id in ids or drops_bytes(self.library, text)

    def _apply_flags(self, data: DataConfig) -> "PretrainedTokenizer":
        """Apply --lang-codes, --source-prefix and --add-tokens, and refuse flags for subwords."""
        refuse_subword_flags(data)
        refuse_prompt(data)
        named = parse_codes([*self.codes, *(data.lang_codes or [])])
        tags, tasks = self.prefixes.tags, self.prefixes.tasks
        if data.lang_codes and not (self.languages or tags or tasks or published_languages(self)):
            raise UserError("this model has no tokens for those languages. Leave out --lang-codes.")
        tokenizer = replace(
            self,
            codes=tuple(f"{lang}={code}" for lang, code in named.items()),
            prefix=self.prefix if data.source_prefix is None else data.source_prefix,
        )
        return add_missing_tokens(tokenizer, requested_tokens(data))

    @property
    def direction(self) -> Direction:
        return self.source_lang, self.target_lang

    @cached_property
    def named_codes(self) -> dict[str, str]:
        """The code that --lang-codes gives for each language."""
        return parse_codes(self.codes)

    @cached_property
    def languages(self) -> dict[str, int]:
        """The id of each language's token."""
        return language_ids(self.library, [*self.added_languages, *self.named_codes.values()])

    @cached_property
    def prefixes(self) -> Prefixes:
        """The tags and tasks that the model was published with or has learned."""
        ids = {} if self.languages else token_ids(self.library, SOURCE)
        tokens = [token for token, index in ids.items() if index < self.sizes[SOURCE]]
        learned = {(s, t): prefix for s, t, prefix in self.learned}
        return read_prefixes(json.loads(dict(self.files)["config.json"]), tokens, learned)

    @cached_property
    def needed_prefix(self) -> str | None:
        """The text before each source, or None if the model needs one and has none."""
        if self.prefix is not None:
            return self.prefix
        return self.prefixes.find(self.direction, self.named_codes)


def _upgrade_learned(
    manifest: Mapping[str, Any], tokenizer: PretrainedTokenizer
) -> tuple[tuple[str, str, str], ...]:
    """Return a manifest's learned prefixes, with those that its run used but did not store.

    Up to checkpoint format 2, a run gave a tag to all sources of its target language, but only
    where the model spelled that language as the user did. Marian's tags were looked up as today.
    """
    learned = []
    for source, target, prefix in manifest.get("learned", [(*tokenizer.direction, None)]):
        if prefix is None:
            source, library, codes = ANY_SOURCE, tokenizer.library, tokenizer.named_codes
            tag = f"<2{codes.get(target, target)}>"
            if getattr(library, "supported_language_codes", None):
                prefix = tokenizer.prefixes.find((source, target), codes)
            else:
                prefix = f"{tag} " if tag in token_ids(library, SOURCE) else ""
        if prefix is not None:
            learned.append((source, target, prefix))
    return tuple(learned)
