"""How a pretrained model is told what to translate, and the directions that it cannot serve."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipetrain.data.tokenizers.languages import (
    contradicts,
    find_code,
    format_codes,
    new_code,
    why_not_found,
)
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer


def find_language_codes(tokenizer: "PretrainedTokenizer") -> tuple[str, ...]:
    """Return the model's codes for the source and the target, or () if it has no such tokens."""
    if not tokenizer.languages:
        return ()
    if not all(tokenizer.direction):
        raise UserError(
            "the model is multilingual. Name the two languages with -s and -t.\n"
            + format_codes(tokenizer.languages)
        )
    return tuple(_language_code(tokenizer, lang) for lang in tokenizer.direction)


def _language_code(tokenizer: "PretrainedTokenizer", lang: str) -> str:
    """Return the model's code for one language, and refuse a language that it has not learned."""
    named = tokenizer.named_codes.get(lang)
    if not (code := find_code(lang, named, tokenizer.languages)):
        advice = why_not_found(lang, named, tokenizer.languages)
        if new := named or new_code(lang, tokenizer.languages):
            flags = f"--add-tokens {new} --lang-codes {lang}={new}"
            advice += f"\n  To fine-tune it on a new language, give {flags}"
        raise UserError(advice)
    if tokenizer.languages[code] >= min(tokenizer.sizes):
        raise UserError(
            f"the model's tokeniser has the language {code}, but its embeddings have no row "
            f"for it, so it never learned that language. Fine-tune it with --add-tokens {code}"
        )
    return code


def published_languages(tokenizer: "PretrainedTokenizer") -> tuple[str, ...]:
    """Return the source and target that a Marian model was published for, if it names both."""
    stated = [getattr(tokenizer.library, key, None) for key in ("source_lang", "target_lang")]
    return tuple(map(str, stated)) if all(stated) else ()


def is_other_direction(tokenizer: "PretrainedTokenizer") -> bool:
    """Return whether the two languages contradict those that the model was published for."""
    asked = [tokenizer.named_codes.get(lang, lang) for lang in tokenizer.direction]
    sides = 1 if tokenizer.prefixes.tags else 2  # Tags say more exactly what it writes.
    return any(map(contradicts, asked[:sides], published_languages(tokenizer)))


def check_direction(tokenizer: "PretrainedTokenizer") -> None:
    """Refuse a direction that the model was neither published nor fine-tuned for."""
    if is_other_direction(tokenizer) and tokenizer.prefix is None and not tokenizer.learned:
        asked = zip(("-s", "-t"), tokenizer.direction, strict=True)
        raise UserError(
            f"found {' '.join(f'{flag} {lang}' for flag, lang in asked if lang)}, but the "
            f"model translates {' to '.join(published_languages(tokenizer))}. Correct -s and -t, "
            "or name a model for that direction."
        )


def check_can_mix(tokenizers: Sequence["PretrainedTokenizer"]) -> None:
    """Refuse directions, given as a tokenizer for each, that one run cannot train together."""
    for one, other in itertools.combinations(tokenizers, 2):
        pair = f"{one.target_lang} and {other.target_lang}"
        signals = {(t.source_prefix, t.vocabulary.target) for t in (one, other)}
        if one.target_lang != other.target_lang and len(signals) == 1:
            raise UserError(
                f"this model has no token or prefix that tells {pair} apart. Start a new run "
                "with --finetune-from-model and without --source-prefix, which makes them."
            )
