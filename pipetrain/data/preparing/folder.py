"""Writes a prepared folder: fairseq's files, plus the tokeniser and the references."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from pipetrain.data.caching.staging import build_once, fingerprint
from pipetrain.data.corpora.bitext import Bitext, rejected_path, write_table
from pipetrain.data.corpora.discovery import no_rejected_error
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.prepared import read_manifest
from pipetrain.data.corpora.report import log_token_stats
from pipetrain.data.preparing.cleaning import Cleaning, clean_splits
from pipetrain.data.preparing.recipe import Recipe
from pipetrain.data.preparing.vocabulary import learn_tokenizer
from pipetrain.data.tables.table import Table
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.manifest import MANIFEST, dictionary_name
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

TextLoader = Callable[[Path], tuple[Mapping[str, Bitext], Recipe]]
"""A function that takes a scratch folder, and returns each split's text and the final recipe."""
Checksums = dict[str, dict[str, str]]
"""Files' checksums, by split and then by file name."""


def prepare_text(
    texts: Mapping[str, Bitext | Table],
    recipe: Recipe,
    destdir: Path,
    workers: int | None = None,
    cleaning: Cleaning | None = None,
    needs_rejected: bool = False,
) -> None:
    """Prepare the user's own text files or tables in `destdir`.

    With `needs_rejected`, the first of them must have rejected translations.
    """

    def as_bitext(text: Bitext | Table, prefix: Path) -> Bitext:
        if isinstance(text, Bitext):
            return text
        write_table(text, prefix)
        plain = Bitext.from_table(text, prefix)
        return replace(plain, target=plain.source) if recipe.only_source else plain

    def load_texts(scratch: Path) -> tuple[dict[str, Bitext], Recipe]:
        plain = {name: as_bitext(text, scratch / name) for name, text in texts.items()}
        if needs_rejected and not (first := next(iter(plain.values()))).rejected:
            raise no_rejected_error(first)
        return plain, recipe

    origin: dict[str, object] = {
        name: text.key if isinstance(text, Table) else text.checksums
        for name, text in texts.items()
    }
    if needs_rejected:  # A folder that was prepared without them is not the same.
        origin["needs rejected"] = True
    prepare(origin, load_texts, recipe, destdir, workers, cleaning, _checksums_in(destdir, texts))


def prepare(
    origin: object,
    load_texts: TextLoader,
    recipe: Recipe,
    destdir: Path,
    workers: int | None,
    cleaning: Cleaning | None,
    texts_in_destdir: Checksums | None = None,
) -> None:
    """Fill `destdir`, unless it holds the same already.

    `origin` identifies the text. `texts_in_destdir` goes into the manifest, to detect later edits.
    """
    langs = recipe.source_lang, recipe.target_lang
    model_filter = cleaning.open_filter(langs) if cleaning and cleaning.open_filter else None
    key = fingerprint(origin, recipe.key(), *filter(None, [cleaning, model_filter]))

    def write(staging: Path) -> None:
        (scratch := staging / "scratch").mkdir()
        raw_texts, final_recipe = load_texts(scratch)
        for text in raw_texts.values():
            text.check()
        texts = raw_texts
        notes: dict[str, object] = {"fingerprint": key, "texts": texts_in_destdir or {}}
        if cleaning:
            texts = clean_splits(raw_texts, cleaning, langs, scratch, workers, model_filter)
            notes["cleaning"] = cleaning.flags()
        _write_folder(texts, final_recipe, notes, staging, workers)
        for text in raw_texts.values():
            text.check_unchanged()

    last = [dictionary_name(lang) for lang in (langs[:1] if recipe.only_source else langs)]
    if build_once(destdir, last, write):
        log.info(f"prepared {destdir}")
    elif (manifest := read_manifest(destdir)) and manifest["fingerprint"] == key:
        log.info(f"{destdir} is prepared already")
    else:
        raise UserError(
            f"{destdir} already holds data prepared from other text, with other settings or by "
            "another version. Choose another --destdir, remove that one, or use it as it is."
        )


def _write_folder(
    texts: Mapping[str, Bitext],
    recipe: Recipe,
    notes: Mapping[str, object],
    folder: Path,
    workers: int | None,
) -> None:
    """Learn the tokenizer, and write it and all splits into `folder`. `notes` join the manifest."""
    tokenizer = learn_tokenizer(recipe, texts.get("train"), workers)
    langs, files = (tokenizer.source_lang, tokenizer.target_lang), tokenizer.to_files()
    manifest = json.loads(files[MANIFEST]) | dict(notes)
    if recipe.learns_sentencepiece:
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
            log_token_stats(f"{name} {langs[side]}", ids, vocabulary)
            if name != "train":  # Ids cannot give back a reference's unknown words.
                write_lines(Path(f"{prefixes[side]}.txt"), read_lines(path))
        if text.rejected:
            ids = Sentences(rejected_path(prefixes[1]), vocabulary.target)
            log_token_stats(f"{name} rejected", ids, vocabulary)


def _checksums_in(destdir: Path, texts: Mapping[str, Bitext | Table]) -> Checksums:
    """Return the checksums of those text files that lie in the prepared folder itself."""
    checksums: Checksums = {}
    for name, text in texts.items():
        for path, digest in zip(text.paths, text.checksums, strict=True):
            if os.path.realpath(path.parent) == os.path.realpath(destdir):
                checksums.setdefault(name, {})[path.name] = digest
    return checksums
