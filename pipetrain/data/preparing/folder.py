"""Writing a prepared folder: fairseq's files, plus the tokeniser and the references."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.prepared import read_manifest
from pipetrain.data.corpora.report import describe
from pipetrain.data.preparing.learning import Recipe, learn_tokenizer
from pipetrain.data.preparing.staging import build_once, fingerprint
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.subwords import MANIFEST, dictionary_name
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

# Given a scratch folder, the text of each split and the recipe to prepare it by.
Supply = Callable[[Path], tuple[Mapping[str, Bitext], Recipe]]


def prepare_text(
    texts: Mapping[str, Bitext], recipe: Recipe, destdir: Path, workers: int | None = None
) -> None:
    origin = {name: text.checksums for name, text in texts.items()}
    prepare(origin, lambda scratch: (texts, recipe), recipe, destdir, workers)


def prepare(
    origin: object, supply: Supply, recipe: Recipe, destdir: Path, workers: int | None
) -> None:
    """Fill `destdir`, unless it holds the same already. `origin` identifies the text."""
    key = fingerprint(origin, recipe.key())

    def write(staging: Path) -> None:
        (staging / "scratch").mkdir()
        _write(*supply(staging / "scratch"), key, staging, destdir, workers)

    last = [dictionary_name(recipe.source_lang), dictionary_name(recipe.target_lang)]
    if build_once(destdir, last, write):
        log.info(f"prepared {destdir}")
    elif read_manifest(destdir).get("fingerprint") == key:
        log.info(f"{destdir} is prepared already")
    else:
        raise UserError(
            f"{destdir} already holds data prepared from other text or with other settings. "
            "Choose another --destdir, or remove that one."
        )


def _write(
    texts: Mapping[str, Bitext],
    recipe: Recipe,
    key: str,
    folder: Path,
    destdir: Path,
    workers: int | None,
) -> None:
    for text in texts.values():
        text.check()
    tokenizer = learn_tokenizer(recipe, texts.get("train"), workers)
    files = tokenizer.to_files()
    manifest = json.loads(files[MANIFEST]) | {"fingerprint": key}
    if recipe.segmenter.bpe == "sentencepiece":
        manifest["vocab_size"] = recipe.vocab_size
    if beside := _texts_in(destdir, texts):
        manifest["texts"] = beside
    files[MANIFEST] = f"{json.dumps(manifest, indent=2)}\n".encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    langs = tokenizer.source_lang, tokenizer.target_lang
    vocabulary = tokenizer.vocabulary
    for name, text in texts.items():
        log.info(f"{name}: {text.size[0]:,} pairs")
        prefixes = [folder / f"{name}.{'-'.join(langs)}.{lang}" for lang in langs]
        text.binarize(tokenizer, prefixes[0], prefixes[1], workers)
        for side, path in enumerate((text.source, text.target)):
            ids = Sentences(prefixes[side], (vocabulary.source, vocabulary.target)[side])
            describe(f"{name} {langs[side]}", ids, vocabulary)
            if name != "train":  # Ids cannot give back a reference's unknown words.
                write_lines(Path(f"{prefixes[side]}.txt"), read_lines(path))
    for text in texts.values():
        text.check_unchanged()


def _texts_in(destdir: Path, texts: Mapping[str, Bitext]) -> dict[str, dict[str, str]]:
    """For each split, the checksums of those of its files that lie in the prepared folder."""
    found: dict[str, dict[str, str]] = {}
    for name, text in texts.items():
        for path, digest in zip((text.source, text.target), text.checksums, strict=True):
            if path.parent.samefile(destdir):
                found.setdefault(name, {})[path.name] = digest
    return found
