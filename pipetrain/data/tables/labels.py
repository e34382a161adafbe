"""Interprets labels (column names, keys and language tags) as languages or as sides."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from pipetrain.data.tables.request import Columns
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

_PLAIN_ROLES = ({"source", "src"}, {"target", "tgt", "trg"})
# What tables call the two sides, in English and in some other languages.
_ROLES = (
    _PLAIN_ROLES[0]
    | {"input", "original", "article", "document", "question", "prompt"}
    | {"quelle", "quelltext", "ausgangstext", "origen", "origem", "оригинал", "原文"},
    _PLAIN_ROLES[1]
    | {"output", "translation", "translated", "reference", "summary", "highlights", "answer"}
    | {"ziel", "zieltext", "übersetzung", "cible", "traduction", "destino"}
    | {"traducción", "tradução", "traduzione", "перевод", "译文", "訳文"},
)
_FILLERS = {"text", "sentence", "sentences", "segment", "translation"}
# A column with such a word in its name is about the text, and is not the text.
_METADATA = {"lang", "language", "locale", "id", "url", "note", "notes", "comment", "comments"}
_HEADER_WORDS = {"string", "phrase", "phrases", "word", "words", "term", "column", "col", "label"}
_HEADER_WORDS |= _FILLERS | _METADATA | _ROLES[0] | _ROLES[1] | {"chosen", "rejected"}
# The words that may stand beside `chosen` or `rejected` in the name of a column of text.
_BESIDE_VERDICT = _FILLERS | _ROLES[1] | {"response", "completion"}
_SCRIPT_AND_REGION = re.compile(r"([a-z]{4})?( ?([a-z]{2}|\d{3}))?")
_CODE = re.compile(r"([a-z]{2,3})([-_][A-Za-z0-9]{2,4}){0,2}|([A-Z]{2,3})([-_][A-Z]{2})?")
_CAMEL_HUMP = re.compile("(?<=[a-z]{2})(?=[A-Z][a-z])")
_SENTENCE_END = re.compile("[.!?…。！？؟।][\"'”“’»«」) ]*$")
_MAX_LABEL_WORDS = 6
# How well a label names a language, from worst to best.
_NO_MATCH, _REGIONAL, _EXACT = range(3)


def match_language(labels: Sequence[str], langs: Direction, where: str) -> Columns:
    """Find the label that is named after each language: de, de-AT, deu_Latn, German, Deutsch."""
    columns = [_best_match(labels, lang, langs, where) for lang in langs]
    if columns[0] is not None and columns[0] == columns[1]:  # As pt-BR is for -s pt -t pt-BR.
        ranks = [_match_rank(labels[columns[0]], lang, langs) for lang in langs]
        columns[ranks.index(min(ranks))] = None
    return columns


def match_mention(labels: Sequence[str], langs: Direction) -> Columns:
    """Find the one label that has each language among further words: "German phrases"."""
    mentions = [[_mentions(label, lang, langs) for lang in langs] for label in labels]
    sides = [[source and not target, target and not source] for source, target in mentions]
    return [_only_index(is_side[side] for is_side in sides) for side in (0, 1)]


def match_source_target(labels: Sequence[str]) -> Columns:
    """Find the labels `source` and `target`."""
    texts = [" ".join(_key_words(label)) for label in labels]
    return [_only_index(text in names for text in texts) for names in _PLAIN_ROLES]


def match_role(labels: Sequence[str]) -> Columns:
    """Find labels such as `sourceString` and `targetString`, or `text` and `summary`."""
    roles = [_side_named(label) for label in labels]
    if 0 not in roles:
        roles = [0 if label.strip().lower() == "text" else _side_named(label) for label in labels]
    return [_only_index(role == side for role in roles) for side in (0, 1)]


def names_verdict(label: str, verdict: str, langs: Direction) -> bool:
    """Tell whether a label names the "chosen" or the "rejected" translation.

    `rejected`, `rejected_translation` and `rejected.en` do, but `rejected_score` does not.
    """
    words = _all_words(label)
    if verdict not in words or not may_be_label(label):
        return False
    others = " ".join(word for word in words if word != verdict and word not in _BESIDE_VERDICT)
    return not others or is_named_after(others, langs[1], langs)


def has_verdicts(labels: Sequence[str], langs: Direction) -> bool:
    """Tell whether the labels name both a chosen and a rejected translation."""
    return all(
        any(names_verdict(label, verdict, langs) for label in labels)
        for verdict in ("chosen", "rejected")
    )


def is_named_after(label: str, lang: str, langs: Direction) -> bool:
    """Tell whether a label is the code or the name of `lang`, with or without a region."""
    return _match_rank(label, lang, langs) != _NO_MATCH


def language_in_label(label: str) -> str | None:
    """Return the language whose two-letter code is the label, or whose English name is in it."""
    names = _names_in("en")
    if len(label) == 2 and label.lower() in names:
        return label.lower()
    words = _key_words(label)
    for code, name in names.items():
        # Among further words only major languages count, since "Ga" and "Fang" are names too.
        if name == " ".join(words) or (len(code) == 2 and name in words):
            return code
    return None


def is_language_code(cell: str) -> bool:
    """Tell whether a cell is a known language's code, such as de, deu_Latn or EN-US."""
    match = _CODE.fullmatch(cell)
    return match is not None and _short_code((match[1] or match[3]).lower()) in _names_in("en")


def ends_like_sentence(cell: str) -> bool:
    return _SENTENCE_END.search(cell[-10:]) is not None


def may_be_label(cell: str) -> bool:
    """Tell whether a cell is short and unpunctuated, as a column's name is."""
    words = _all_words(cell)
    return len(words) <= _MAX_LABEL_WORDS and (len(cell) < 4 or not ends_like_sentence(cell))


def is_usual_label(cell: str) -> bool:
    """Tell whether a cell has only words that headers use: `text`, `sentence2`, `German words`."""
    words = [word.rstrip("0123456789") for word in _all_words(cell) if not word.isdecimal()]
    others = [word for word in words if word not in _HEADER_WORDS]
    return len(others) < len(words) and may_be_label(cell) and all(map(language_in_label, others))


def _only_index(matches: Iterable[object]) -> int | None:
    """Return the index of the one true item, or None if there are none or several."""
    indices = [index for index, is_match in enumerate(matches) if is_match]
    return indices[0] if len(indices) == 1 else None


def _side_named(label: str) -> int | None:
    """Return 0 for a label that means the source, 1 for the target, and None for any other."""
    words = set(_all_words(label))
    if not may_be_label(label) or words & _METADATA:
        return None
    side = _only_index(words & names for names in _ROLES)
    return None if side is None or language_in_label(label) else side


def _mentions(label: str, lang: str, langs: Direction) -> bool:
    """Tell whether a label has the name or the code of `lang` among its words."""
    words, wanted = _all_words(label), _key_words(lang)
    if not (wanted and may_be_label(label)) or _METADATA & (set(words) - set(wanted)):
        return False
    code, text = _short_code(wanted[0]), " ".join(words)
    # An ending may follow the name, as in "Deutscher Satz".
    if any(re.search(rf"\b{re.escape(name)}\w?\w?\b", text) for name in _names_of(code, langs)):
        return True
    # Codes such as "it" and "de" are words too, so they count only in `clean_de` or "Text (de)".
    bracketed = " ".join(re.findall(r"[(\[](.*?)[)\]]", label[:100]))
    return code in map(_short_code, _all_words(bracketed) if " " in label.strip() else words)


def _best_match(labels: Sequence[str], lang: str, langs: Direction, where: str) -> int | None:
    """Return the index of the label that names `lang` best, or None. A tie is refused."""
    if lang and labels.count(lang) == 1:
        return labels.index(lang)
    other = langs[1 - langs.index(lang)]
    ranks = [
        _NO_MATCH if _key_words(text) == _key_words(other) else _match_rank(text, lang, langs)
        for text in labels
    ]
    if not (best := max(ranks, default=_NO_MATCH)):
        return None
    tied_labels = [text for text, rank in zip(labels, ranks, strict=True) if rank == best]
    if len(tied_labels) > 1:
        raise UserError(
            f"{where} has both {tied_labels[0]!r} and {tied_labels[1]!r} for {lang}. "
            "Name the source and the target that you mean with --columns A,B."
        )
    return ranks.index(best)


def _match_rank(label: str, lang: str, langs: Direction) -> int:
    """Rank how well a whole label names `lang`."""
    words, wanted = _key_words(label), _key_words(lang)
    if not words or not wanted:
        return _NO_MATCH
    if words == wanted:
        return _EXACT
    code, *rest = [_short_code(words[0]), *words[1:]]
    wanted_code, *wanted_rest = [_short_code(wanted[0]), *wanted[1:]]
    if (code, rest) == (wanted_code, wanted_rest):
        return _EXACT
    start, extra = rest[: len(wanted_rest)], " ".join(rest[len(wanted_rest) :])
    if (code, start) == (wanted_code, wanted_rest) and _SCRIPT_AND_REGION.fullmatch(extra):
        return _REGIONAL
    # German, Deutsch, or German (Austria).
    name = " ".join(_key_words(label.partition("(")[0]))
    if not wanted_rest and name in _names_of(wanted_code, langs):
        return _REGIONAL if "(" in label else _EXACT
    return _NO_MATCH


def _names_of(code: str, langs: Direction) -> set[str]:
    """Return a language's names in English and in the two languages."""
    locales = ["en", *(_short_code(words[0]) for words in map(_key_words, langs) if words)]
    return {name for locale in locales if (name := _names_in(locale).get(code))}


def _all_words(label: str) -> list[str]:
    """Split a label into lower-case words, at punctuation and at camelCase humps."""
    spaced = _CAMEL_HUMP.sub(" ", unicodedata.normalize("NFKC", label[:100]))
    return re.findall(r"[^\W_]+", spaced.casefold())


def _key_words(label: str) -> list[str]:
    """Split a label into lower-case words, without fillers such as "text"."""
    return [word for word in _all_words(label) if word not in _FILLERS]


def _short_code(code: str) -> str:
    """Return a language code's shortest form: de for deu."""
    from babel.core import get_global

    return str(get_global("language_aliases").get(code, code))


@functools.cache
def _names_in(code: str) -> dict[str, str]:
    """Return what the language `code` calls each language, by that one's code."""
    from babel import Locale, localedata

    names = Locale(code).languages if localedata.exists(code) else {}
    return {key: " ".join(_key_words(name)) for key, name in names.items()}
