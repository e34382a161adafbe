"""Gives a new vocabulary the tokens that --augment-case needs.

Without them, text in capitals falls into single letters, which a small model learns badly. With a
twin of each subword, it is split as ordinary text is. training/case_twins.py ties their embeddings.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from pipetrain.data.augmenting.case import (
    UPPER_SHARE,
    Recaser,
    can_show_upper,
    to_lower,
    to_upper,
)
from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.preparing.recipe import Recipe
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.pieces import parse_model
from pipetrain.data.tokenizers.segmenter import Segmenter

_SAMPLE_LINES = 1000


def cased_share(text: Bitext, both_ways: bool) -> float:
    """Estimate the share of the pairs that could be shown in capitals."""
    paths = [text.source, text.target] if both_ways else [text.source]
    step = 1 + text.size[0] // _SAMPLE_LINES
    sources = [line for path in paths for line in itertools.islice(read_lines(path), 0, None, step)]
    return sum(map(can_show_upper, sources)) / max(len(sources), 1)


def with_case_twins(model: bytes, recipe: Recipe, train: Bitext, size: int) -> bytes:
    """Return a BPE model of at most `size` pieces, in which twins displace the rarest merges.

    If only a share of the pairs has case, only that share of the merges, the commonest, get twins.
    """
    reach = recipe.case_share and cased_share(train, recipe.both_ways)
    if not reach:
        return model
    parsed = parse_model(model)
    normal = [piece.piece for piece in parsed.pieces if piece.type == piece.NORMAL]
    others = [piece for piece in parsed.pieces if piece.type != piece.NORMAL]
    merges = [piece for piece in normal if len(piece) > 1]
    letters = [piece for piece in normal if len(piece) == 1]

    def twins(piece: str, change: Callable[[str, str], str]) -> Iterator[str]:
        yield from (change(piece, lang) for lang in (recipe.source_lang, recipe.target_lang))

    forms = (twin for c in letters for change in (to_upper, to_lower) for twin in twins(c, change))
    letters = list(dict.fromkeys([*letters, *"".join(forms)]))
    # A merge's place in `queue` decides whether it gets an entry, and its order when it applies.
    # Lower-case twins apply last, so that they do not divert the merges of ordinary words.
    queue: list[tuple[float, str, int]] = []
    for rank, piece in enumerate(merges, 1):
        queue.append((rank, piece, rank))
        queue += [(rank / reach, twin, rank) for twin in twins(piece, to_upper)]
        queue += [(rank / reach, twin, rank + len(merges)) for twin in twins(piece, to_lower)]
    queue.sort(key=lambda entry: entry[0])
    taken = {piece.piece for piece in others}
    letters = [letter for letter in letters if letter not in taken]
    taken.update(letters)
    orders: dict[str, int] = {}
    for _, piece, order in queue:
        if piece not in taken and (piece in orders or len(taken) + len(orders) < size):
            orders[piece] = min(order, orders.get(piece, order))

    del parsed.pieces[:]
    parsed.pieces.extend(others)
    for index, piece in enumerate([*sorted(orders, key=orders.__getitem__), *letters]):
        parsed.pieces.add(piece=piece, score=-index)
    return parsed.SerializeToString()


def count_other_cases(
    segmenter: Segmenter, lang: str, case_share: float, lines: list[str]
) -> Counter[str]:
    """Count the symbols of the lines in upper and lower case, as often as training shows them."""
    mark = "@@ " if segmenter.bpe == "none" else None
    recaser = Recaser(lang, segmenter.whole_words, mark, inside_words=False)
    splitter = replace(segmenter, moses=False)
    texts = [" ".join(segmenter.words(line, lang)) for line in lines]
    counts = Counter[str]()
    for change, share in ((recaser.upper, UPPER_SHARE), (recaser.lower, 1 - UPPER_SHARE)):
        changed = (new for text in texts if (new := change(text)) != text)
        symbols = Counter(symbol for text in changed for symbol in splitter.split(text, lang))
        counts.update({s: math.ceil(count * share * case_share) for s, count in symbols.items()})
    return counts
