"""Opening DATA, of whichever kind it is."""

from collections.abc import Sequence
from pathlib import Path

from pipetrain.data.codec import Codec
from pipetrain.data.known import prepare_known
from pipetrain.data.prepared import dictionary_languages, open_prepared, stored_codec
from pipetrain.data.raw import languages_of, open_raw
from pipetrain.data.split import Corpus
from pipetrain.data.text import unreadable
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig


def open_corpus(data: DataConfig, splits: Sequence[str], codec: Codec | None = None) -> Corpus:
    """The named splits, in the ids of a model's `codec` if one is given."""
    folder = _folder(data)
    opener = open_prepared if _is_prepared(folder) else open_raw
    corpus = opener(folder, data, splits, codec)
    source, target = corpus.codec.source_dictionary, corpus.codec.target_dictionary
    if data.joined_dictionary and source != target:
        raise UserError(
            "--share-all-embeddings and --joined-dictionary need one dictionary for both "
            f"languages, but found two, of {len(source):,} and {len(target):,} entries. Prepare "
            "the data with --joined-dictionary, or use --share-decoder-input-output-embed."
        )
    return corpus


def read_codec(data: DataConfig) -> Codec:
    """The dictionaries of a prepared folder, with its tokenisers and those that the flags add."""
    return stored_codec(_folder(data), data).with_tokenizers(data)


def stored_vocabulary(data: DataConfig, model: Codec) -> Codec | None:
    """That of a prepared folder. Raw text has none: it is read with the model's."""
    folder = _folder(data)
    return stored_codec(folder, data, model) if _is_prepared(folder) else None


def _folder(data: DataConfig) -> Path:
    if not data.path:
        raise UserError("found no DATA. Name a folder of parallel text or of prepared data.")
    folder = Path(data.path).expanduser().absolute()
    try:
        if data.corpus and not _holds_data(folder, data):
            prepare_known(data.corpus, data, folder)
        next(folder.iterdir(), None)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{data.path} is not a folder. Expected one of parallel text or of prepared data."
        ) from None
    except OSError as error:
        raise unreadable(folder, error) from None
    return folder


def _holds_data(folder: Path, data: DataConfig) -> bool:
    return folder.is_dir() and (
        len(dictionary_languages(folder)) > 1 or bool(languages_of(folder, data.train_subset))
    )


def _is_prepared(folder: Path) -> bool:
    return any(folder.glob("*.*-*.*.idx"))
