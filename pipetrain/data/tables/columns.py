"""Which of a table's columns, keys or language tags holds which language."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

Row = tuple[int, str, str]
"""Where a pair stands in its file, its source and its target."""

_ROLES = (("source", "src"), ("target", "tgt", "trg"))
_FILLERS = ("text", "sentence", "sentences", "segment", "translation")
_SCRIPT_AND_REGION = re.compile(r"([a-z]{4})?( ?([a-z]{2}|\d{3}))?")
# How well a label names a language.
_NOT, _REGIONAL, _EXACTLY = range(3)


def find_columns(labels: Sequence[str], langs: Direction, where: str) -> list[int | None]:
    """For each language, the label that is named after it, or else `source` and `target`."""
    found = [_best(labels, lang, langs, where) for lang in langs]
    if found[0] is not None and found[0] == found[1]:  # As pt-BR does for -s pt -t pt-BR.
        loser = min((0, 1), key=lambda side: _fit(labels[found[0] or 0], langs[side], langs))
        found[loser] = None
    if None in found:
        roles = [
            [at for at, label in enumerate(labels) if " ".join(_words(label)) in names]
            for names in _ROLES
        ]
        if all(len(places) == 1 for places in roles):
            return [places[0] for places in roles]
    return found


def names_a_language(label: str) -> bool:
    """Any language: by its two letters or its English name."""
    words, names = _words(label), _names_in("en")
    return " ".join(words) in names.values() or (len(label) == 2 and label.lower() in names)


def lacking(
    where: str, kind: str, labels: Sequence[str], found: Sequence[int | None], langs: Direction
) -> UserError:
    missing = " or ".join(lang for lang, at in zip(langs, found, strict=True) if at is None)
    listed = ", ".join(repr(label[:30]) for label in labels[:12]) or "none"
    return UserError(
        f"{where} has no {kind} for {missing}. It has: {listed}. "
        f"Name two of those with -s and -t, or call the {kind}s {langs[0]} and {langs[1]}."
    )


def _best(labels: Sequence[str], lang: str, langs: Direction, where: str) -> int | None:
    if labels.count(lang) == 1:
        return labels.index(lang)
    other = langs[1 - langs.index(lang)]
    fits = [_NOT if _words(text) == _words(other) else _fit(text, lang, langs) for text in labels]
    if not (best := max(fits, default=_NOT)):
        return None
    if len(equal := [text for text, fit in zip(labels, fits, strict=True) if fit == best]) > 1:
        raise UserError(
            f"{where} has both {equal[0]!r} and {equal[1]!r} for {lang}. "
            "Give the full name of one to -s or -t, or remove the other."
        )
    return fits.index(best)


def _fit(label: str, lang: str, langs: Direction) -> int:
    words, wanted = _words(label), _words(lang)
    if not words or not wanted:
        return _NOT
    if words == wanted:
        return _EXACTLY
    code, *rest = [_short(words[0]), *words[1:]]
    own, *own_rest = [_short(wanted[0]), *wanted[1:]]
    if (code, rest) == (own, own_rest):
        return _EXACTLY
    extra = " ".join(rest[len(own_rest) :])
    if (code, rest[: len(own_rest)]) == (own, own_rest) and _SCRIPT_AND_REGION.fullmatch(extra):
        return _REGIONAL
    # German, Deutsch, or German (Austria).
    name = " ".join(_words(label.partition("(")[0]))
    spoken = ["en", *(_short(words[0]) for words in map(_words, langs) if words)]
    if name and not own_rest and any(_names_in(one).get(own) == name for one in spoken):
        return _REGIONAL if "(" in label else _EXACTLY
    return _NOT


def _words(label: str) -> list[str]:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", label[:100]).casefold())
    return [word for word in words if word not in _FILLERS]


def _short(code: str) -> str:
    """de for deu."""
    from babel.core import get_global

    return str(get_global("language_aliases").get(code, code))


@functools.cache
def _names_in(code: str) -> dict[str, str]:
    """What that language calls each language."""
    from babel import Locale, localedata

    names = Locale(code).languages if localedata.exists(code) else {}
    return {key: " ".join(_words(name)) for key, name in names.items()}
