"""Language codes in their many spellings, and finding a model's code for a language."""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from pipetrain.errors import UserError, did_you_mean

# Names for a side of a corpus, though most are also the code of some language.
_SIDES = {"src", "tgt", "trg", "inp", "out", "ref", "hyp", "doc", "sum", "txt"}
_CODE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]+)*")
# Synonyms that translation models use, and Unicode's tables lack.
_SYNONYMS = {"nb": "no", "pbt": "ps", "quy": "qu", "fuv": "ff", "ns": "nso"}
_ALIASES = {"pob": "pt-BR"}  # As OPUS spells it.
_SCRIPT_SYNONYMS = {"Hang": "Kore"}


class _Language(NamedTuple):
    """A language code, parsed and normalised."""

    name: str
    """The code that is the same for a macrolanguage and its standard form, such as ar and arb."""
    variety: str
    script: str
    territory: str
    is_narrowed: bool
    """Whether the code names a script or a territory."""


def parse_codes(entries: Iterable[str]) -> dict[str, str]:
    """Parse the entries of --lang-codes, such as `de=deu_Latn`, into a code for each language."""
    pairs = [entry.partition("=") for entry in entries]
    for lang, equals, code in pairs:
        if not (lang and code):
            raise UserError(f"--lang-codes has {lang}{equals}{code}; expected such as de=deu_Latn.")
    return {lang: code for lang, _, code in pairs}


def matching_codes(lang: str, known: Collection[str]) -> list[str]:
    """Return the codes that fit best: `de`, `ger` and `German` all find `deu_Latn` or `de_DE`."""
    if lang in known:
        return [lang]
    if alike := sorted(code for code in known if _fold_code(code) == _fold_code(lang)):
        return alike
    if not (asked := _parse(lang)):
        return []
    parsed = {
        code: language
        for code in known
        if (language := _parse(code)) and language.name == asked.name
    }
    misfits = {
        code: (
            language.script != asked.script,
            language.territory != asked.territory,
            language.territory != "",
            language.variety != asked.variety,
        )
        for code, language in parsed.items()
        if language.script == asked.script or not asked.is_narrowed
    }
    least = min(misfits.values(), default=None)
    return sorted(code for code, misfit in misfits.items() if misfit == least)


def find_code(lang: str, named: str | None, known: Collection[str]) -> str | None:
    """Return the one code that is meant. `named` is what --lang-codes has for the language."""
    codes = matching_codes(named or lang, known)
    return codes[0] if len(codes) == 1 else None


def why_not_found(lang: str, named: str | None, known: Collection[str]) -> str:
    """Explain why `find_code` gave nothing, with what the model has and what to do."""
    if codes := matching_codes(named or lang, known):
        return (
            f"to this model, {named or lang} could mean {' or '.join(codes)}. Choose one, as in "
            f"--lang-codes {lang}={codes[0]}"
        )
    if named:
        problem = f"--lang-codes has {lang}={named}, but the model has no such language."
        return f"{problem}{did_you_mean(named, known)}\n{format_codes(known)}"
    if close := _related_codes(lang, known):
        advice = f"If you mean {' or '.join(close)}, say so, as in --lang-codes {lang}={close[0]}"
    else:
        advice = f"If it is one of these, say which with --lang-codes {lang}=CODE"
    problem = f"the model is multilingual, and {lang} is not among its languages."
    return f"{problem}\n{format_codes(known)}\n  {advice}"


def new_code(lang: str, known: Collection[str]) -> str | None:
    """Return a code in the form of the known ones, if `lang` is a language that they lack."""
    import langcodes

    parsed = _parse(lang)
    if not parsed or matching_codes(lang, known) or not langcodes.tag_is_valid(parsed.variety):
        return None
    [(length, _)] = Counter(len(code.partition("_")[2]) for code in known).most_common(1)
    if length == len("Latn"):
        return f"{langcodes.get(parsed.variety).to_alpha3()}_{parsed.script}"
    return f"{parsed.variety}_{parsed.territory or 'XX'}" if length else lang


def format_codes(codes: Iterable[str]) -> str:
    """Return an indented paragraph that lists a model's codes, for an error message."""
    text = f"It has: {', '.join(sorted(codes))}."
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")


def same_language(one: str, other: str) -> bool:
    """Return whether two codes are spellings of one language in one script."""
    first, second = _parse(one), _parse(other)
    if not (first and second):
        return _fold_code(one) == _fold_code(other)
    territories = {first.territory, second.territory} - {""}
    return (first.name, first.script) == (second.name, second.script) and len(territories) < 2


def contradicts(lang: str, stated: str) -> bool:
    """Return whether `lang` is surely not the stated language, nor any one of a stated `fr+es`.

    A name for a group, such as OPUS-MT's `mul`, `roa` or `ROMANCE`, contradicts nothing.
    """
    if not (asked := _parse(lang)):
        return False
    for code in stated.split("+"):
        language = _parse(code)
        if (
            not language
            or language.name not in _english_names()
            or _macrolanguage(language) == _macrolanguage(asked)
        ):
            return False
    return True


def is_language(lang: str) -> bool:
    """Return whether the word can name a language, unlike `src` or `summary`."""
    return _parse(lang) is not None


def english_name(lang: str) -> str:
    """Return `German` for `de`, or the code itself if no name is known."""
    if not (parsed := _parse(lang)):
        return lang
    names = _english_names()
    if not (name := names.get(parsed.variety) or names.get(parsed.name)):
        return lang
    usual = _parse(parsed.variety)
    is_plain = usual and (parsed.script, parsed.territory) == (usual.script, "")
    return name if is_plain else f"{name} ({lang})"


def full_english_name(lang: str) -> str | None:
    """Return `German` for `de` and `Brazilian Portuguese` for `pt-BR`, or None if it has none."""
    from babel import Locale

    parsed, names = _parse(lang), _english_names()
    if not parsed or not (name := names.get(parsed.variety) or names.get(parsed.name)):
        return None
    usual, english = _parse(parsed.variety), Locale("en")
    if parsed.territory:
        part, part_name = parsed.territory, english.territories.get(parsed.territory)
    elif usual and parsed.script != usual.script:
        part, part_name = parsed.script, english.scripts.get(parsed.script)
    else:
        return name
    return names.get(f"{parsed.name}_{part}") or f"{name} ({part_name or part})"


def standard_code(lang: str) -> str | None:
    """Return the shortest BCP 47 code: `de` for `deu_Latn` or `German`, and `pt-BR` for `pt_br`."""
    if not (parsed := _parse(lang)):
        return None
    usual = _parse(parsed.name)
    script = parsed.script if usual and parsed.script != usual.script else ""
    return "-".join(filter(None, [parsed.name, parsed.territory or script]))


def _fold_code(code: str) -> str:
    return code.lower().replace("-", "_")


@cache
def _english_names() -> dict[str, str]:
    """Return each language's English name, by its code."""
    from babel import Locale

    names = Locale("en").languages
    return {str(code): names[code] for code in names if code not in ("mul", "und", "zxx")}


@cache
def _parse(code: str) -> _Language | None:
    """Parse a language's code or English name. Return None if it names no language."""
    import langcodes

    if code.lower() in _SIDES:
        return None
    if not _CODE.fullmatch(code):
        named = (key for key, name in _english_names().items() if name.lower() == code.lower())
        code = next(named, "")
    try:  # mBART writes XX for no territory.
        language = langcodes.Language.get(_ALIASES.get(code, code).removesuffix("_XX"))
    except ValueError:
        return None
    standard = language.prefer_macrolanguage()
    if language.variants or not (language.language and standard.language):
        return None
    name = _SYNONYMS.get(standard.language, standard.language)
    script = standard.update_dict({"language": name}).maximize().script or ""
    return _Language(
        name,
        language.language,
        _SCRIPT_SYNONYMS.get(script, script),
        language.territory or "",
        bool(language.script or language.territory),
    )


def _macrolanguage(language: _Language) -> str:
    """Return the macrolanguage: Arabic for Moroccan Arabic, and Norwegian for Nynorsk."""
    from langcodes.data_dicts import MACROLANGUAGES

    return MACROLANGUAGES.get(language.name, language.name)


def _related_codes(lang: str, known: Collection[str]) -> list[str]:
    """Return the codes of the same macrolanguage, or of the country that `jp` or `cz` names."""
    import langcodes
    from babel.languages import get_official_languages

    if not (asked := _parse(lang)):
        return []
    if len(lang) == 2 and not langcodes.tag_is_valid(lang):
        spoken = get_official_languages(lang, de_facto=True)
        return [code for language in spoken for code in matching_codes(language, known)]
    return sorted(
        c for c in known if (other := _parse(c)) and _macrolanguage(other) == _macrolanguage(asked)
    )
