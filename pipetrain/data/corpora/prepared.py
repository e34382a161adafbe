"""Reads, in place, a folder that `pipetrain prepare` or `fairseq-preprocess` wrote."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.corpora.bitext import rejected_path
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.report import unknown_share
from pipetrain.data.corpora.split import Corpus, MissingSplit, Split, check_aligned
from pipetrain.data.corpora.stale_text import check_not_edited
from pipetrain.data.corpora.tagged import with_tag
from pipetrain.data.text import read_text, refuse_unreadable
from pipetrain.data.tokenizers.dictionary import SPECIALS, UNK, Dictionary
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.manifest import (
    MANIFEST,
    MODEL_FILES,
    dictionary_name,
    parse_manifest,
)
from pipetrain.data.tokenizers.merges import read_merges
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer, dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


def dictionary_languages(folder: Path) -> list[str]:
    """List the languages for which a folder has a dict.LANG.txt."""
    return sorted(path.name[len("dict.") : -len(".txt")] for path in folder.glob("dict.*.txt"))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest in today's format, or None for a folder of fairseq's, which has none."""
    path = folder / MANIFEST
    return parse_manifest(read_text(path), str(path)) if path.exists() else None


def load_folder_segmenter(folder: Path) -> Segmenter:
    """Load the segmenter that made a folder. For one of fairseq's, it only splits at spaces."""
    if not (manifest := read_manifest(folder)):
        return Segmenter()
    return Segmenter.from_manifest(manifest, _read_subword_model(folder, manifest["bpe"]))


def load_folder_tokenizer(
    folder: Path, data: DataConfig, model: Tokenizer | None = None
) -> SubwordTokenizer:
    """Load a folder's tokenizer, in the direction that the flags, `model` or the files give."""
    segmenter, langs = load_folder_segmenter(folder), _choose_direction(folder, data, model)
    source, target = (Dictionary.load(folder / dictionary_name(lang)) for lang in langs)
    tokenizer = SubwordTokenizer(*langs, source, target, segmenter)
    manifest = read_manifest(folder)
    if manifest and tokenizer.has_other_dictionaries and not manifest["other_dictionaries"]:
        raise UserError(
            f"the dictionaries in {folder} do not list the pieces of its sentencepiece.model. "
            "Copy the folder again, or prepare the data again."
        )
    return tokenizer


def open_prepared(
    folder: Path, data: DataConfig, names: Sequence[str], model: Tokenizer | None
) -> Corpus:
    """Open the named splits, in the ids of `model` or else of the folder's own dictionaries."""
    stored, manifest = load_folder_tokenizer(folder, data, model), read_manifest(folder)
    if model and not model.dictionaries:
        raise UserError(
            f"{folder} holds token ids of its own vocabulary, but a pretrained model brings "
            "another. Give a folder of plain text as DATA."
        )
    if model is None:
        tokenizer: Tokenizer = stored
        if data.vocab_size not in (manifest and manifest["vocab_size"], DataConfig.vocab_size):
            log.warning(f"{folder} is prepared already, so --vocab-size does not apply to it")
    else:
        tokenizer = model.with_languages(stored.source_lang, stored.target_lang)
    tokenizer = tokenizer.with_flags(data)
    if data.source_prefix:
        raise UserError(
            f"{folder} is tokenised already, so --source-prefix needs plain text as DATA."
        )
    assert tokenizer.dictionaries
    # The stored lines are references only if decoding undoes what preparing did, and no more.
    same_steps = _segmenting_steps(tokenizer) == _segmenting_steps(stored)
    splits = {}
    for name in names:
        prefix = find_prefix(folder, name, stored.source_lang, stored.target_lang)
        source, target = (
            Path(f"{prefix}.{lang}") for lang in (tokenizer.source_lang, tokenizer.target_lang)
        )
        if Path(f"{source}.idx").exists() != Path(f"{target}.idx").exists():
            raise UserError(
                f"{name} of {folder} has only one language, as after --only-source, but this needs "
                "both. pipetrain generate translates such a split."
            )
        sides = (
            with_tag(
                _open_side(source, stored.source_dictionary, tokenizer.dictionaries[0]), tokenizer
            ),
            _open_side(target, stored.target_dictionary, tokenizer.dictionaries[1]),
        )
        check_aligned(Path(f"{source}.idx"), len(sides[0]), Path(f"{target}.idx"), len(sides[1]))
        rejected, index = None, Path(f"{rejected_path(target)}.idx")
        if data.preference and index.exists():
            dictionaries = stored.target_dictionary, tokenizer.dictionaries[1]
            rejected = _open_side(rejected_path(target), *dictionaries)
            check_aligned(Path(f"{source}.idx"), len(sides[0]), index, len(rejected))
        check_not_edited(folder, name, prefix, stored, manifest, rejected is not None)
        source_text, target_text = (
            text if same_steps and text.exists() else None
            for text in (Path(f"{source}.txt"), Path(f"{target}.txt"))
        )
        splits[name] = Split(name, *sides, target_text, source_text=source_text, rejected=rejected)
    return Corpus(tokenizer, splits)


def _segmenting_steps(tokenizer: Tokenizer) -> tuple[str, bool]:
    """Return the steps that decoding undoes: the subword method, and whether Moses runs."""
    return tokenizer.subword_method, tokenizer.uses_moses


def _read_subword_model(folder: Path, bpe: str) -> bytes:
    if bpe == "none":
        return b""
    path = folder / MODEL_FILES[bpe]
    with refuse_unreadable(path):
        return read_merges(path) if bpe == "subword_nmt" else path.read_bytes()


def _choose_direction(folder: Path, data: DataConfig, model: Tokenizer | None) -> tuple[str, str]:
    """Return the source and the target language, and refuse a folder that leaves them open."""
    langs = dictionary_languages(folder)
    pairs = [
        (source, target)
        for source, target in itertools.permutations(langs, 2)
        if data.source_lang in (None, source) and data.target_lang in (None, target)
    ]
    if len(pairs) > 1 and model and (model.source_lang, model.target_lang) in pairs:
        return model.source_lang, model.target_lang
    if not pairs:
        asked = " and ".join(filter(None, [data.source_lang, data.target_lang])) or "two languages"
        raise UserError(
            f"{folder} has dictionaries (dict.LANG.txt) for {', '.join(langs) or 'no language'}, "
            f"expected {asked}. Check -s and -t, and that the folder is complete."
        )
    if len(pairs) > 1:
        pairs = [pair for pair in pairs if _split_names(folder, *pair)]
    if len(pairs) != 1:
        raise UserError(
            f"{folder} holds {', '.join(langs)}, but not which to translate into which. "
            "Give -s and -t."
        )
    return pairs[0]


def _split_names(folder: Path, source: str, target: str) -> list[str]:
    """List the splits whose files are named for this direction."""
    end = f".{source}-{target}.{source}.idx"
    return [path.name.removesuffix(end) for path in folder.iterdir() if path.name.endswith(end)]


def find_prefix(folder: Path, name: str, *langs: str) -> Path:
    """Return the prefix SPLIT.A-B of a split's files, which may be named for either direction."""
    available = []
    for source, target in itertools.permutations(langs):
        names = _split_names(folder, source, target)
        if name in names:
            return folder / f"{name}.{source}-{target}"
        available += names
    raise MissingSplit(
        f"{folder} has no {name} split for {' and '.join(langs)}. "
        f"It has: {', '.join(sorted(set(available))) or 'none'}. Name one of those, or prepare it."
    )


def _open_side(prefix: Path, stored: Dictionary, wanted: Dictionary) -> Sentences:
    """Open one side's ids, mapped from the `stored` dictionary to the `wanted` if they differ."""
    vocabulary = dictionary_vocabulary(len(stored), len(stored))
    side = vocabulary.source
    if wanted.has_ids_of(stored):
        return Sentences(prefix, side)
    if len(stored) != len(wanted):
        raise UserError(
            f"the dictionary of {prefix}.bin has {len(stored):,} entries, but the model's has "
            f"{len(wanted):,}. Use the data that the model was trained on, or give the text itself."
        )
    renumber = np.array([wanted.ids.get(symbol, UNK) for symbol in stored.symbols])
    renumber[: len(SPECIALS)] = range(len(SPECIALS))
    sentences = Sentences(prefix, side, renumber)
    log.warning(
        f"the dictionary of {prefix}.bin is not the model's. Its tokens are looked up in the "
        f"model's, where {unknown_share(vocabulary, sentences):.2%} of them are unknown."
    )
    return sentences
