"""Measures how much training text there is, before any vocabulary is learned."""

import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.indexed import read_sizes
from pipetrain.data.folders import DataFolder, training_folders
from pipetrain.data.monolingual import find_monolingual
from pipetrain.data.opening import prepared_tokenizer
from pipetrain.data.preparing.inputs import raw_segmenter
from pipetrain.data.preparing.other_cases import cased_share
from pipetrain.data.scripts import HAN, KANA
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.schema import DataConfig

_CHARACTERS_PER_TOKEN = 4  # Usual for subwords. A prepared folder has no text to count.
_SAMPLE_CHARACTERS = 10_000_000
_DENSE = re.compile(f"[{HAN}{KANA}]")


@dataclass(frozen=True)
class CorpusSize:
    pairs: int
    characters: int
    """An estimate for both languages together. A Chinese or Japanese character counts as three."""
    shares_dictionary: bool
    """Whether a model trained from scratch has one dictionary for both languages."""
    is_prepared: bool
    """Whether a prepared folder brings the vocabulary, so that --vocab-size has no effect."""
    alphabet: int = 0
    """How many different characters the raw text has."""
    validates_preference: bool = False
    """Whether the validation set that picks the best model has rejected translations."""
    forward_share: float = 1.0
    """The share of the pairs that are not the reverse of others, by --both-directions."""
    cased_share: float = 1.0
    """The share of the pairs that a model trained from scratch could be shown in capitals."""
    has_subword_model: bool = True
    """Whether such a model's vocabulary comes with the rules that split words."""


def training_size(data: DataConfig, model: Tokenizer | None = None) -> CorpusSize:
    """Add up all folders and shards of `data`. `model` supplies missing languages."""
    stored, texts, alphabet = None, [], set[str]()
    folders = training_folders(data, model)
    forward_pairs, characters = monolingual_size(data, folders[0].direction)
    ways = 2 if folders[0].both_ways else 1
    pairs, characters = ways * forward_pairs, ways * characters
    for folder in folders:
        vocabulary = prepared_tokenizer(folder.settings, model)
        stored = stored or vocabulary
        for name in folder.shards:
            if vocabulary:
                size = _prepared_size(folder.prefix(name), folder.direction)
            else:
                texts.append(folder.text(name))
                size = _raw_size(texts[-1], alphabet)
            ways = 2 if folder.both_ways else 1
            pairs, characters = pairs + ways * size[0], characters + ways * size[1]
            forward_pairs += size[0]
    if stored:
        shares = stored.source_dictionary == stored.target_dictionary
        bpe, cased = stored.subword_method, float(not stored.lowercases)
    else:
        bpe = raw_segmenter(data, texts[0]).bpe
        shares = data.joined_dictionary or data.both_directions or bpe == "sentencepiece"
        cased_pairs = sum(text.size[0] * cased_share(text, data.both_directions) for text in texts)
        cased = cased_pairs / max(sum(text.size[0] for text in texts), 1)
    compares = bool(data.preference) and _validates_preference(data, folders)
    share = forward_pairs / pairs if pairs else 1.0
    found = CorpusSize(
        pairs, characters, shares, stored is not None, len(alphabet), compares, share
    )
    splits_words = bool(bpe != "none" or data.bpe_codes or data.sentencepiece_model)
    return replace(found, cased_share=cased, has_subword_model=splits_words)


def monolingual_size(data: DataConfig, direction: Direction) -> tuple[int, int]:
    """Return the pairs and characters of --monolingual, with translations as long as the text."""
    paths = [find_monolingual(name, direction, data) for name in data.monolingual or ()]
    sizes = [_raw_size(Bitext(path, path), set()) for path in paths]
    return sum(pairs for pairs, _ in sizes), sum(characters for _, characters in sizes)


def _validates_preference(data: DataConfig, folders: list[DataFolder]) -> bool:
    """Tell whether the first validation set has rejected translations, as held-out pairs do."""
    name, validated = data.valid_subsets[0], folders if data.corpora else folders[:1]
    return all(folder.has_rejected(name) for folder in validated if folder.has_split(name))


def _raw_size(text: Bitext, alphabet: set[str]) -> tuple[int, int]:
    """Return the pairs and the weighted characters, and add a sample's characters to `alphabet`."""
    pairs, characters = text.size
    step, sampled, dense = 1 + characters // _SAMPLE_CHARACTERS, 0, 0
    for path in (text.source, text.target):
        for line in itertools.islice(read_lines(path), 0, None, step):
            alphabet.update(line)
            sampled, dense = sampled + len(line), dense + len(_DENSE.findall(line))
    return pairs, round(characters * (1 + 2 * dense / max(sampled, 1)))


def _prepared_size(prefix: Path, direction: Direction) -> tuple[int, int]:
    """Return a prepared split's pairs, and its characters as estimated from its tokens."""
    # A side that is missing gets its message when the split is opened.
    indexes = [Path(f"{prefix}.{lang}.idx") for lang in direction]
    sides = [read_sizes(index) for index in indexes if index.exists()]
    tokens = sum(int(sizes.sum()) - len(sizes) for sizes in sides)  # Without </s>.
    return len(sides[0]), tokens * _CHARACTERS_PER_TOKEN
