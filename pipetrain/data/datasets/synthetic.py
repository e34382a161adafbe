"""Synthetic German-English pairs from a small grammar, for the demo and for tests.

German marks gender, number and case and puts a subordinate clause's verb last, so a model has to
merge forms and reorder words. Each German sentence has exactly one translation.
"""

import random

Pair = tuple[str, str]

SPLIT_SIZES = {"train": 20_000, "valid": 200, "test": 200}

# Gender, then the German and the English singular and plural.
_BEINGS = [
    ("m", "Mann", "Männer", "man", "men"),
    ("m", "Hund", "Hunde", "dog", "dogs"),
    ("m", "Vogel", "Vögel", "bird", "birds"),
    ("m", "König", "Könige", "king", "kings"),
    ("f", "Frau", "Frauen", "woman", "women"),
    ("f", "Katze", "Katzen", "cat", "cats"),
    ("f", "Maus", "Mäuse", "mouse", "mice"),
    ("f", "Ziege", "Ziegen", "goat", "goats"),
    ("n", "Kind", "Kinder", "child", "children"),
    ("n", "Pferd", "Pferde", "horse", "horses"),
]
_ADJECTIVES = [
    ("klein", "small"),
    ("groß", "big"),
    ("jung", "young"),
    ("hungrig", "hungry"),
    ("fröhlich", "happy"),
]
# The object's case (None without an object), then the singular and plural in each language.
_VERBS = [
    ("accusative", "sieht", "sehen", "sees", "see"),
    ("accusative", "hört", "hören", "hears", "hear"),
    ("accusative", "findet", "finden", "finds", "find"),
    ("accusative", "besucht", "besuchen", "visits", "visit"),
    ("dative", "hilft", "helfen", "helps", "help"),
    ("dative", "folgt", "folgen", "follows", "follow"),
    (None, "schläft", "schlafen", "sleeps", "sleep"),
    (None, "wartet", "warten", "waits", "wait"),
    (None, "spielt", "spielen", "plays", "play"),
]
_OPENINGS = [
    ("Ich weiß, dass", "I know that"),
    ("Wir hoffen, dass", "We hope that"),
    ("Niemand fragt, ob", "Nobody asks whether"),
    ("Ich lache, weil", "I laugh because"),
    ("Wir bleiben, wenn", "We stay if"),
]
# The article and the adjective's ending, by case and then gender ("p" is the plural).
_DEFINITE = {
    "nominative": {"m": ("der", "e"), "f": ("die", "e"), "n": ("das", "e"), "p": ("die", "en")},
    "accusative": {"m": ("den", "en"), "f": ("die", "e"), "n": ("das", "e"), "p": ("die", "en")},
    "dative": {"m": ("dem", "en"), "f": ("der", "en"), "n": ("dem", "en"), "p": ("den", "en")},
}
_INDEFINITE = {
    "nominative": {"m": ("ein", "er"), "f": ("eine", "e"), "n": ("ein", "es")},
    "accusative": {"m": ("einen", "en"), "f": ("eine", "e"), "n": ("ein", "es")},
    "dative": {"m": ("einem", "en"), "f": ("einer", "en"), "n": ("einem", "en")},
}
_MAX_PAIRS = 200_000  # Well under what the grammar holds, so drawing new ones stays quick.


def generate(count: int, seed: int) -> list[Pair]:
    """Return `count` distinct (German, English) pairs, the same for the same seed."""
    if count > _MAX_PAIRS:
        raise ValueError(f"the grammar gives at most {_MAX_PAIRS} pairs, not {count}")
    rng = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        german, english = _random_pair(rng)
        pairs[german] = english
    return list(pairs.items())


def splits() -> dict[str, list[Pair]]:
    """Return the splits of the corpus called `synthetic`. No sentence is in two of them."""
    pairs = generate(sum(SPLIT_SIZES.values()), seed=1)
    # Short sentences run out first, so an unshuffled tail would be longer than the rest.
    random.Random(1).shuffle(pairs)
    return {name: [pairs.pop() for _ in range(size)] for name, size in SPLIT_SIZES.items()}


def _random_pair(rng: random.Random) -> Pair:
    case, *forms = rng.choice(_VERBS)
    plural = rng.random() < 0.35
    subject = _random_noun_phrase(rng, "nominative", plural)
    verb = (forms[plural], forms[2 + plural])
    objects = [_random_noun_phrase(rng, case, rng.random() < 0.35)] if case else []
    german = english = [subject, verb, *objects]
    if rng.random() < 0.4:
        opening = rng.choice(_OPENINGS)
        german, english = [opening, subject, *objects, verb], [opening, *english]
    return _sentence([part[0] for part in german]), _sentence([part[1] for part in english])


def _random_noun_phrase(rng: random.Random, case: str, plural: bool) -> Pair:
    gender, *forms = rng.choice(_BEINGS)
    definite = plural or rng.random() < 0.6
    article, ending = (_DEFINITE if definite else _INDEFINITE)[case]["p" if plural else gender]
    noun = forms[plural]
    if plural and case == "dative" and not noun.endswith("n"):
        noun += "n"
    german, english = [article, noun], ["the" if definite else "a", forms[2 + plural]]
    if rng.random() < 0.4:
        stem, adjective = rng.choice(_ADJECTIVES)
        german.insert(1, stem + ending)
        english.insert(1, adjective)
    return " ".join(german), " ".join(english)


def _sentence(parts: list[str]) -> str:
    """Join phrases into a sentence with a capital and a full stop."""
    text = " ".join(parts)
    return f"{text[0].upper()}{text[1:]}."
