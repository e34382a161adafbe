"""Writing a prepared folder: fairseq's files, plus the tokeniser and the references."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from pipetrain.data.bitext import Bitext
from pipetrain.data.codec import MANIFEST, dictionary_name
from pipetrain.data.indexed import Sentences
from pipetrain.data.learning import Recipe, learn_codec
from pipetrain.data.prepared import read_manifest
from pipetrain.data.report import describe
from pipetrain.data.staging import build_once, fingerprint
from pipetrain.data.text import read_lines, write_lines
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
        _write(*supply(staging / "scratch"), key, staging, workers)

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
    texts: Mapping[str, Bitext], recipe: Recipe, key: str, folder: Path, workers: int | None
) -> None:
    for text in texts.values():
        text.check()
    codec = learn_codec(recipe, texts.get("train"), workers)
    files = codec.to_files()
    manifest = json.loads(files[MANIFEST]) | {"fingerprint": key}
    if recipe.tokenizer.bpe == "sentencepiece":
        manifest["vocab_size"] = recipe.vocab_size
    files[MANIFEST] = f"{json.dumps(manifest, indent=2)}\n".encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    langs = codec.source_lang, codec.target_lang
    dictionaries = codec.source_dictionary, codec.target_dictionary
    for name, text in texts.items():
        log.info(f"{name}: {text.size[0]:,} pairs")
        prefixes = [folder / f"{name}.{'-'.join(langs)}.{lang}" for lang in langs]
        text.binarize(codec, prefixes[0], prefixes[1], workers)
        for side, path in enumerate((text.source, text.target)):
            describe(f"{name} {langs[side]}", Sentences(prefixes[side], len(dictionaries[side])))
            if name != "train":  # Ids cannot give back a reference's unknown words.
                write_lines(Path(f"{prefixes[side]}.txt"), read_lines(path))
