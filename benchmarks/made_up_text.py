"""Parallel text of any size: made-up words with a real language's frequencies and lengths."""

import itertools

import numpy as np

WORDS = 500_000
HELD_OUT = 1000
LETTERS = {"de": ("nrstdhlgmbwfkzp", "eiauoäü"), "en": ("tnshrdlcmwfgpbv", "eaoiuy")}


def lexicon(rng, consonants, vowels):
    """Words by rank. Rare words are longer, and share syllables as real ones do."""
    parts = itertools.product(consonants, vowels, ["", *consonants[:6]])
    syllables = rng.permutation(["".join(part) for part in parts])
    weights = 1 / np.arange(3, len(syllables) + 3)
    drawn = rng.choice(syllables, (WORDS, 4), p=weights / weights.sum()).tolist()
    counts = np.searchsorted([60, 8000, 150_000], np.arange(WORDS)) + 1
    words = ["".join(row[:count]) for row, count in zip(drawn, counts, strict=True)]
    return np.array(words, dtype=object)


def write_text(folder, pairs):
    rng = np.random.default_rng(1)
    lexicons = {lang: lexicon(rng, *letters) for lang, letters in LETTERS.items()}
    shares = np.cumsum(1 / np.arange(2, WORDS + 2) ** 1.1)
    folder.mkdir(parents=True)
    for split, count in {"train": pairs, "valid": HELD_OUT, "test": HELD_OUT}.items():
        for start in range(0, count, 20_000):
            lengths = 1 + rng.gamma(3, 7, min(20_000, count - start)).astype(int)
            ranks = shares.searchsorted(rng.random(lengths.sum()) * shares[-1])
            for lang, words in lexicons.items():
                sentences = np.split(words[ranks], lengths.cumsum()[:-1])
                with (folder / f"{split}.{lang}").open("a", encoding="utf-8") as file:
                    file.writelines(f"{' '.join(row).capitalize()}.\n" for row in sentences)
