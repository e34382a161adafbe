"""Opens DATA, whether it is raw text, a prepared folder or a corpus to download."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pipetrain.data.corpora.discovery import find_languages, split_endings
from pipetrain.data.corpora.prepared import (
    dictionary_languages,
    load_folder_tokenizer,
    open_prepared,
)
from pipetrain.data.corpora.split import Corpus
from pipetrain.data.datasets.registry import prepare_named_corpus
from pipetrain.data.preparing.raw import open_raw
from pipetrain.data.text import unreadable_error
from pipetrain.data.tokenizers.dictionary import SIZE_MULTIPLE, Dictionary
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

# Files that are not a user's text: notes, configs, and a corpus that another process is preparing.
_NO_CORPUS = re.compile(
    r"README.*|.*\.(md|log|ya?ml|sh)|pipetrain\.json|sentencepiece\.model|bpe\.codes"
    r"|dict\..+\.txt|\w+\.\w+-\w+\.\w+\.(bin|idx|txt)"
)


def open_corpus(
    data: DataConfig,
    splits: Sequence[str],
    tokenizer: Tokenizer | None = None,
    hold_out_of: Sequence[str] = (),
) -> Corpus:
    """Open the named splits, in the ids of a model's `tokenizer` if one is given.

    With `hold_out_of`, the names of a raw folder's training shards, valid is taken out of those.
    """
    folder = resolve_data_folder(data)
    if is_raw(data):
        corpus = open_raw(folder, data, splits, tokenizer, hold_out_of)
    else:
        corpus = open_prepared(folder, data, splits, tokenizer)
    if data.joined_dictionary and corpus.tokenizer.dictionaries:
        _check_joined(*corpus.tokenizer.dictionaries)
    if data.train_subset in splits and (tokenizer or is_raw(data)):
        _log_unused_vocab_size(data, corpus.tokenizer, is_stored=tokenizer is not None)
    return corpus


def _log_unused_vocab_size(data: DataConfig, tokenizer: Tokenizer, is_stored: bool) -> None:
    """Log a --vocab-size that has no effect: the vocabulary is stored, or not sentencepiece's."""
    if (asked := data.vocab_size) == DataConfig.vocab_size:
        return
    method, size = tokenizer.subword_method, tokenizer.vocabulary.target.size
    if data.trim_vocabulary:
        log.warning(f"--vocab-size {asked} is unused: --trim-vocabulary keeps what the text needs")
    elif is_stored:
        # A run that resumes with its first flags gets no warning, even if its vocabulary shrank.
        fits = method == "sentencepiece" and size - asked < SIZE_MULTIPLE
        log.log(
            logging.INFO if fits else logging.WARNING,
            f"--vocab-size {asked} is unused: the model keeps its vocabulary of {size:,}",
        )
    elif method != "sentencepiece":
        level = logging.WARNING if data.bpe or data.bpe_codes else logging.INFO
        log.log(
            level, f"--vocab-size {asked} is unused: it is for sentencepiece, not --bpe {method}"
        )


def _check_joined(source: Dictionary, target: Dictionary) -> None:
    """Refuse two different dictionaries where the flags need one."""
    if source != target:
        raise UserError(
            "--share-all-embeddings and --joined-dictionary need one dictionary for both "
            f"languages, but found two, of {len(source):,} and {len(target):,} entries. Prepare "
            "the data with --joined-dictionary, or use --share-decoder-input-output-embed."
        )


def read_tokenizer(data: DataConfig) -> Tokenizer:
    """Return the tokenizer of a prepared folder, with the steps that the flags add."""
    return load_folder_tokenizer(resolve_data_folder(data), data).with_flags(data)


def prepared_tokenizer(data: DataConfig, model: Tokenizer | None) -> SubwordTokenizer | None:
    """Return a prepared folder's tokenizer, or None for raw text, which has none."""
    folder = resolve_data_folder(data)
    return load_folder_tokenizer(folder, data, model) if _is_prepared(folder) else None


def find_direction(data: DataConfig, model: Tokenizer | None) -> Direction:
    """Return DATA's source and target language, from the flags, the files or the model."""
    if stored := prepared_tokenizer(data, model):
        return stored.source_lang, stored.target_lang
    return find_languages(resolve_data_folder(data), data, model)


def is_raw(data: DataConfig) -> bool:
    """Return whether DATA is text that has yet to be tokenised."""
    return not _is_prepared(resolve_data_folder(data))


def split_data_paths(path: str) -> list[str]:
    """Split fairseq's `a:b`, which names a folder for each epoch, unless that folder exists."""
    is_one = os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 (Path may raise)
    return [path] if is_one else [part for part in path.split(":") if part] or [path]


def resolve_data_folder(data: DataConfig) -> Path:
    """Return DATA's folder, or the first of several. A --corpus is prepared there if need be."""
    if not data.path:
        raise UserError("found no DATA. Name a folder of parallel text or of prepared data.")
    folder = expand_home(data.path if data.corpus else split_data_paths(data.path)[0]).absolute()
    try:
        if data.corpus and not _holds_data(folder, data):
            _check_holds_no_other_text(folder, data)
            prepare_named_corpus(data.corpus, data, folder)
        next(folder.iterdir(), None)
    except (FileNotFoundError, NotADirectoryError):
        names_several = expand_home(re.split("[,;]", data.path)[0] or data.path).is_dir()
        message = f"{data.path} is not a folder. Expected one of parallel text or of prepared data."
        if names_several:
            message += " Put a colon between folders to take turns with, or mix data.corpora."
        raise UserError(message) from None
    except OSError as error:
        raise unreadable_error(folder, error) from None
    return folder


def _holds_data(folder: Path, data: DataConfig) -> bool:
    """Return whether the folder has prepared dictionaries or training text."""
    return folder.is_dir() and (
        len(dictionary_languages(folder)) > 1 or bool(split_endings(folder, data.train_subset))
    )


def _check_holds_no_other_text(folder: Path, data: DataConfig) -> None:
    """Refuse to put a known corpus among files that may be the text that the user means."""
    archive = expand_home(data.archive).absolute() if data.archive else None
    if archive and archive.resolve() == folder.resolve():
        return
    for path in sorted(folder.glob("[!.]*")):
        is_copy = archive is not None and archive.resolve().is_relative_to(path.resolve())
        if not (is_copy or _NO_CORPUS.fullmatch(path.name)):
            raise UserError(
                f"{data.path} holds {path.name} but no training data, and --corpus {data.corpus} "
                "would put that corpus there. For your own text, leave --corpus out and call the "
                f"files train.LANG. For {data.corpus}, name a new folder."
            )


def _is_prepared(folder: Path) -> bool:
    return any(folder.glob("*.*-*.*.idx"))
