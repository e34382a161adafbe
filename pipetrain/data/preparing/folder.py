"""Writing a prepared folder: fairseq's files, plus the tokeniser and the references."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from pipetrain.data.caching.staging import build_once, fingerprint
from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.prepared import read_manifest
from pipetrain.data.corpora.report import describe
from pipetrain.data.preparing.cleaning import Cleaning, clean
from pipetrain.data.preparing.learning import learn_tokenizer
from pipetrain.data.preparing.recipe import Recipe
from pipetrain.data.tables.table import Table
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.manifest import MANIFEST, dictionary_name
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

# Given a scratch folder, the text of each split and the recipe to prepare it by.
Supply = Callable[[Path], tuple[Mapping[str, Bitext], Recipe]]
Checksums = dict[str, dict[str, str]]
"""By split, then by file name."""


def prepare_text(
    texts: Mapping[str, Bitext | Table],
    recipe: Recipe,
    destdir: Path,
    workers: int | None = None,
    cleaning: Cleaning | None = None,
) -> None:
    def plain(text: Bitext | Table, prefix: Path) -> Bitext:
        if isinstance(text, Bitext):
            return text
        made = Bitext.made(prefix, text.langs, text.name)
        text.write(made.source, made.target)
        return replace(made, target=made.source) if recipe.only_source else made

    def supply(scratch: Path) -> tuple[dict[str, Bitext], Recipe]:
        return {name: plain(text, scratch / name) for name, text in texts.items()}, recipe

    origin = {
        name: text.key if isinstance(text, Table) else text.checksums
        for name, text in texts.items()
    }
    prepare(origin, supply, recipe, destdir, workers, cleaning, _texts_in(destdir, texts))


def prepare(
    origin: object,
    supply: Supply,
    recipe: Recipe,
    destdir: Path,
    workers: int | None,
    cleaning: Cleaning | None = None,
    beside: Checksums | None = None,
) -> None:
    """Fill `destdir`, unless it holds the same already. `origin` identifies the text."""
    key = fingerprint(origin, recipe.key(), *filter(None, [cleaning]))
    langs = recipe.source_lang, recipe.target_lang

    def write(staging: Path) -> None:
        (scratch := staging / "scratch").mkdir()
        given, final = supply(scratch)
        for text in given.values():
            text.check()
        texts = clean(given, cleaning, langs, scratch, workers) if cleaning else given
        notes = {"fingerprint": key, "cleaning": cleaning and asdict(cleaning), "texts": beside}
        _write(texts, final, {name: note for name, note in notes.items() if note}, staging, workers)
        for text in given.values():
            text.check_unchanged()

    last = [dictionary_name(lang) for lang in (langs[:1] if recipe.only_source else langs)]
    if build_once(destdir, last, write):
        log.info(f"prepared {destdir}")
    elif read_manifest(destdir).get("fingerprint") == key:
        log.info(f"{destdir} is prepared already")
    else:
        raise UserError(
            f"{destdir} already holds data prepared from other text, with other settings or by "
            "another version. Choose another --destdir, remove that one, or use it as it is."
        )


def _write(
    texts: Mapping[str, Bitext],
    recipe: Recipe,
    notes: Mapping[str, object],
    folder: Path,
    workers: int | None,
) -> None:
    tokenizer = learn_tokenizer(recipe, texts.get("train"), workers)
    langs, files = (tokenizer.source_lang, tokenizer.target_lang), tokenizer.to_files()
    manifest = json.loads(files[MANIFEST]) | dict(notes)
    if recipe.segmenter.bpe == "sentencepiece" and not recipe.segmenter.model:
        manifest["vocab_size"] = recipe.vocab_size
    files[MANIFEST] = f"{json.dumps(manifest, indent=2)}\n".encode()
    if not recipe.knows_target:
        del files[dictionary_name(langs[1])]
    for name, content in files.items():
        (folder / name).write_bytes(content)
    vocabulary = tokenizer.vocabulary
    for name, text in texts.items():
        log.info(f"{name}: {text.size[0]:,} {'sentences' if recipe.only_source else 'pairs'}")
        prefixes = [folder / f"{name}.{'-'.join(langs)}.{lang}" for lang in langs]
        text.binarize(tokenizer, prefixes[0], None if recipe.only_source else prefixes[1], workers)
        for side, path in enumerate(recipe.sides(text)):
            ids = Sentences(prefixes[side], (vocabulary.source, vocabulary.target)[side])
            describe(f"{name} {langs[side]}", ids, vocabulary)
            if name != "train":  # Ids cannot give back a reference's unknown words.
                write_lines(Path(f"{prefixes[side]}.txt"), read_lines(path))


def _texts_in(destdir: Path, texts: Mapping[str, Bitext | Table]) -> Checksums:
    """Of the files that lie in the prepared folder."""
    found: Checksums = {}
    for name, text in texts.items():
        paths = text.paths if isinstance(text, Table) else (text.source, text.target)
        for path, digest in zip(paths, text.checksums, strict=True):
            if os.path.realpath(path.parent) == os.path.realpath(destdir):
                found.setdefault(name, {})[path.name] = digest
    return found
