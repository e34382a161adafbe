"""Opens a folder of raw text, which is tokenised once into the cache."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pipetrain.data.caching.entries import cache_entry, cache_folder
from pipetrain.data.caching.staging import fingerprint
from pipetrain.data.corpora.bitext import Bitext, rejected_path
from pipetrain.data.corpora.discovery import find_languages, find_split
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.prepared import load_folder_tokenizer
from pipetrain.data.corpora.split import Corpus, Split, is_shard
from pipetrain.data.preparing.holdout import hold_out
from pipetrain.data.preparing.inputs import raw_segmenter
from pipetrain.data.preparing.recipe import Recipe
from pipetrain.data.preparing.vocabulary import learn_tokenizer
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.data.tokenizers.manifest import FORMAT_VERSION
from pipetrain.data.tokenizers.segmenter import moses_tokenize
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


def open_raw(
    folder: Path,
    data: DataConfig,
    names: Sequence[str],
    model: Tokenizer | None,
    hold_out_of: Sequence[str],
) -> Corpus:
    """Open the named splits, in the ids of `model` or else of a vocabulary learned from them.

    With `hold_out_of`, the names of the training shards, valid is taken out of those.
    """
    source, target = find_languages(folder, data, model)
    needed = names if model else [data.train_subset, *names]
    texts = find_split_texts(folder, data, needed, (source, target), hold_out_of)
    if model is None:
        shards = [text for name, text in texts.items() if is_shard(name, data.train_subset)]
        model = learn_cached_tokenizer(
            data, [(text, (source, target)) for text in shards], list(texts.values())
        )
    tokenizer = model.with_languages(source, target).with_flags(data)
    return Corpus(tokenizer, encode_splits({name: texts[name] for name in names}, tokenizer))


def find_split_texts(
    folder: Path,
    data: DataConfig,
    names: Sequence[str],
    direction: Direction,
    hold_out_of: Sequence[str],
) -> dict[str, Bitext]:
    """Return the text of the named splits, and of the shards that valid is held out of."""
    texts = {
        name: find_split(folder, name, *direction, data.columns, bool(data.preference))
        for name in dict.fromkeys([*names, *hold_out_of])
        if not (hold_out_of and name == "valid")
    }
    if hold_out_of:
        shards = [texts[name] for name in hold_out_of]
        texts[hold_out_of[0]], texts["valid"] = hold_out(shards, direction, data.both_directions)
        pairs, origin = texts["valid"].size[0], shards[0].name
        log.info(f"found no valid split, so {pairs:,} pairs of {origin} are held out as valid")
    return texts


def encode_splits(texts: Mapping[str, Bitext], tokenizer: Tokenizer) -> dict[str, Split]:
    """Return the ids of each named text, from the cache if they are there."""
    key = fingerprint(tokenizer.to_files())
    return {name: _encode_split(name, text, tokenizer, key) for name, text in texts.items()}


def learn_cached_tokenizer(
    data: DataConfig, texts: Sequence[tuple[Bitext, Direction]], checked: Sequence[Bitext]
) -> Tokenizer:
    """Learn one vocabulary from all `texts`, or take it from the cache.

    A fault in one of `checked` is reported before the slow work.
    """
    segmenter, (source, target) = raw_segmenter(data, texts[0][0]), texts[0][1]
    if segmenter.bpe == "none" and not data.bpe:
        log.info("the text has many '@@ ', so it is taken as segmented already (--bpe none)")
    size, joined = data.vocab_size, data.joined_dictionary or data.both_directions
    recipe = Recipe(source, target, segmenter, size, joined)
    recipe = replace(recipe, case_share=data.augment_case, both_ways=data.both_directions)

    def write(staging: Path) -> None:
        for text in checked:
            text.check()
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            tokenizer = _learn_joint(recipe, texts, Path(scratch))
        for name, content in tokenizer.to_files().items():
            (staging / name).write_bytes(content)
        for text, _ in texts:
            text.check_unchanged()

    further = [(text.checksums, direction) for text, direction in texts[1:]]
    entry = cache_entry((FORMAT_VERSION, recipe.key(), texts[0][0].checksums, *further), write)
    return load_folder_tokenizer(entry, DataConfig(source_lang=source, target_lang=target))


def _learn_joint(
    recipe: Recipe, texts: Sequence[tuple[Bitext, Direction]], scratch: Path
) -> Tokenizer:
    """Learn one tokenizer from several corpora, which may differ in their languages."""
    if len(texts) == 1:
        return learn_tokenizer(recipe, texts[0][0], workers=None)
    # Moses has rules for each language, so it runs before the texts are joined.
    moses, joined = recipe.segmenter.moses, Bitext(scratch / "source", scratch / "target")

    def lines(side: int) -> Iterator[str]:
        for text, langs in texts:
            for line in read_lines((text.source, text.target)[side]):
                yield moses_tokenize(line, langs[side], split_dashes=True) if moses else line

    write_lines(joined.source, lines(0))
    write_lines(joined.target, lines(1))
    without_moses = replace(recipe, segmenter=replace(recipe.segmenter, moses=False))
    tokenizer = learn_tokenizer(without_moses, joined, workers=None)
    return replace(tokenizer, segmenter=replace(tokenizer.segmenter, moses=moses))


def _encode_split(name: str, text: Bitext, tokenizer: Tokenizer, key: str) -> Split:
    """Return a split's ids, tokenising it unless it is cached. `key` identifies the tokenizer."""

    def write(staging: Path) -> None:
        log.info(f"tokenising {text.size[0]:,} {name} pairs into {cache_folder()}")
        text.binarize(tokenizer, staging / "source", staging / "target", workers=None)
        text.check_unchanged()

    entry = cache_entry((key, text.checksums), write)
    source = Sentences(entry / "source", tokenizer.vocabulary.source)
    target = Sentences(entry / "target", tokenizer.vocabulary.target)
    rejected = Sentences(rejected_path(entry / "target"), target.side) if text.rejected else None
    texts = text.target, text.checksums[1], text.source, text.checksums[0]
    return Split(name, source, target, *texts, rejected)
