"""Finds the languages of a training text that a model spells badly, and their scripts."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.languages import standard_code
from pipetrain.data.tokenizers.pair_merging import Word
from pipetrain.data.tokenizers.spelling import NO_PIECE, Speller

SAMPLED_PAIRS = 100_000
"""The most pairs that are read of a corpus."""
_LONGER = 1.5
"""A language is new if it takes this many times the tokens of its translations."""
_LACKING = 0.1
"""It is also new if this share of its tokens is unknown, added or only a part of a character."""
_MINOR_SCRIPT = 0.02
"""The share of a language's letters that makes a further script its own, as katakana is."""
LATIN = "LATIN"


@dataclass
class Language:
    """A sample of one language's training text, as the model spells it."""

    stretches: Counter[Word] = field(default_factory=Counter)
    """The counts of what `Speller.split` yields."""
    characters: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    tokens_of_translations: int = 0

    @property
    def relative_length(self) -> float:
        """Its tokens for each token of the other side."""
        return self.tokens / max(1, self.tokens_of_translations)

    def scripts(self) -> set[str]:
        """Return its main script and its other common ones. Latin counts only as the main one."""
        counts = Counter[str]()
        for character, count in self.characters.items():
            if script := script_of(character):
                counts[script] += count
        common = [name for name, n in counts.most_common() if n >= _MINOR_SCRIPT * counts.total()]
        return {*common[:1], *(name for name in common if name != LATIN)}


def script_of(character: str) -> str | None:
    """Return a letter's script, which its name begins with. Other characters have none."""
    if unicodedata.category(character)[0] not in "LM":
        return None
    return unicodedata.name(character, "UNNAMED").partition(" ")[0]


def sample_languages(speller: Speller, texts: Sequence[TrainingText]) -> dict[str, Language]:
    """Spell a sample of each text, which is the same on every machine."""
    languages = defaultdict[str, Language](Language)
    for text in texts:
        pairs = _sample(zip(text.sources, text.targets, strict=False))
        for side, lang in enumerate(text.direction):
            own, other = languages[lang], languages[text.direction[1 - side]]
            for pieces in speller.split(side, lang, [pair[side] for pair in pairs]):
                own.stretches[tuple(pieces)] += 1
                own.tokens += len(pieces)
                other.tokens_of_translations += len(pieces)
    for language in languages.values():
        # The model's own text has been normalised, and put in lower case if it is.
        for stretch, count in language.stretches.items():
            spelled = b"".join(map(speller.to_bytes, stretch)).decode(errors="ignore")
            for character in spelled:
                language.characters[character] += count
    return dict(languages)


def find_new_languages(speller: Speller, languages: dict[str, Language]) -> list[str]:
    """Name the languages that the model spells badly, or else the one that it spells worst."""
    new = [
        lang
        for lang, language in languages.items()
        if language.relative_length >= _LONGER or _lacking_share(speller, language) >= _LACKING
    ]
    # English may take more tokens than a terser language, but it is hardly the one that is meant.
    likely = [lang for lang in reversed(languages) if standard_code(lang) != "en"] or [*languages]
    return new or [max(likely, key=lambda lang: languages[lang].relative_length)]


def _lacking_share(speller: Speller, language: Language) -> float:
    """Return the share of the language's tokens that the published model has no letters for."""
    counts = Counter[str]()
    for pieces, count in language.stretches.items():
        for piece in pieces:
            counts[piece] += count

    def is_lacking(piece: str) -> bool:
        text = speller.to_bytes(piece).decode(errors="replace")
        return piece == NO_PIECE or piece in speller.added or "\ufffd" in text

    return sum(n for piece, n in counts.items() if is_lacking(piece)) / max(1, language.tokens)


def _sample(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Draw up to `SAMPLED_PAIRS` of the pairs in one pass."""
    rng, kept = random.Random(1), list[tuple[str, str]]()
    for index, pair in enumerate(pairs):
        if index < SAMPLED_PAIRS:
            kept.append(pair)
        elif (place := rng.randrange(index + 1)) < SAMPLED_PAIRS:
            kept[place] = pair
    return kept
