"""Finding a multilingual model's name for a language of the data."""

import re
from collections.abc import Sequence

from pipetrain.errors import UserError, did_you_mean
from pipetrain.extras import import_extra


def find_code(lang: str, named: str | None, known: Sequence[str]) -> str:
    """`named` is what --lang-codes has for it. Otherwise `de` finds `de`, `de_DE` or `deu_Latn`."""
    if named:
        if named in known:
            return named
        raise UserError(
            f"--lang-codes has {lang}={named}, but the model has no such language."
            f"{did_you_mean(named, known)} --add-tokens {named} adds it when fine-tuning."
        )
    if lang in known:
        return lang
    if len(re.split("[-_]", lang)[0]) == 2:
        meaning = _meaning(lang)
        found = [code for code in known if meaning and _meaning(code) == meaning]
    else:  # Almost any three letters are some language's old code: `src` is Sardinian.
        found = [code for code in known if code.startswith(f"{lang}_")]
    if len(found) == 1:
        return found[0]
    problem = f"could mean {' or '.join(found)}" if found else "is not among its languages"
    raise UserError(
        f"the model is multilingual, and {lang} {problem}. Give its name for it, as in "
        f"--lang-codes {lang}={(found or known)[0]}"
    )


def _meaning(code: str) -> tuple[str, str] | None:
    """The language, with a dialect counted as its standard, and the script."""
    langcodes = import_extra("langcodes", "huggingface")
    try:
        language = langcodes.Language.get(code.removesuffix("_XX")).prefer_macrolanguage()
    except ValueError:
        return None
    return (language.language, language.maximize().script) if language.language else None
