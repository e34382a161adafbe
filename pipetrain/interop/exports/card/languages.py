"""A card's languages. A user may call the sides of a corpus anything."""

import re

import langcodes
from babel import Locale

from pipetrain.data.tokenizers.languages import full_english_name, is_language
from pipetrain.interop.exports.card.markdown import quoted


def iso_code(lang: str) -> str | None:
    """Return `de` for `de`, `deu_Latn` or `German`, and None for a word such as `src`."""
    if not is_language(lang):
        return None
    names = Locale("en").languages
    code = next((str(code) for code in names if names[code].lower() == lang.lower()), lang)
    code = re.split("[-_]", code)[0]
    return langcodes.get(code).language if langcodes.tag_is_valid(code) else None


def describe_direction(source: str, target: str) -> str:
    """Return such as "German to English". A name that is no language's is quoted."""
    return " to ".join(full_english_name(lang) or quoted(lang) for lang in (source, target))
