"""A folder of raw text, tokenised once into a cache."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pipetrain.data.corpora.bitext import (
    Bitext,
)
from pipetrain.data.corpora.finding import find_languages, find_split
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.prepared import stored_tokenizer
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.preparing.entries import cache_folder, cached
from pipetrain.data.preparing.learning import Recipe, learn_tokenizer
from pipetrain.data.preparing.staging import fingerprint
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import FORMAT_VERSION
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


def open_raw(
    folder: Path, data: DataConfig, names: Sequence[str], model: Tokenizer | None
) -> Corpus:
    source, target = find_languages(folder, data, model)
    needed = names if model else [data.train_subset, *names]
    texts = {name: find_split(folder, name, source, target) for name in needed}
    if model is None:
        segmenter = Segmenter.requested(data, default="sentencepiece")
        recipe = Recipe(source, target, segmenter, data.vocab_size, data.joined_dictionary)
        tokenizer = _learned(recipe, texts).with_flags(data)
    else:
        tokenizer = model.with_languages(source, target).with_flags(data)
    key = fingerprint(tokenizer.to_files())
    return Corpus(tokenizer, {name: _encoded(name, texts[name], tokenizer, key) for name in names})


def _learned(recipe: Recipe, texts: dict[str, Bitext]) -> Tokenizer:
    """The vocabulary of the first text."""
    train = next(iter(texts.values()))

    def write(staging: Path) -> None:
        for text in texts.values():
            text.check()
        for name, content in learn_tokenizer(recipe, train, workers=None).to_files().items():
            (staging / name).write_bytes(content)
        train.check_unchanged()

    entry = cached((FORMAT_VERSION, recipe.key(), train.checksums), write)
    languages = DataConfig(source_lang=recipe.source_lang, target_lang=recipe.target_lang)
    return stored_tokenizer(entry, languages)


def _encoded(name: str, text: Bitext, tokenizer: Tokenizer, key: str) -> Split:
    def write(staging: Path) -> None:
        log.info(f"tokenising {text.size[0]:,} {name} pairs into {cache_folder()}")
        text.binarize(tokenizer, staging / "source", staging / "target", workers=None)
        text.check_unchanged()

    entry = cached((key, text.checksums), write)
    source = Sentences(entry / "source", tokenizer.vocabulary.source)
    target = Sentences(entry / "target", tokenizer.vocabulary.target)
    return Split(name, source, target, text.target, text.checksums[1])
