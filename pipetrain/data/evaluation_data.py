"""Opens DATA for a trained model, in the way that its run read it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.split import Corpus
from pipetrain.data.folders import DataFolder, folder_configs, training_folders
from pipetrain.data.opening import find_direction, is_raw, open_corpus, resolve_data_folder
from pipetrain.data.preparing.raw import encode_splits, find_split_texts
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import Config, DataConfig
from pipetrain.system.home import expand_home


def open_as_trained(
    data: DataConfig,
    splits: Sequence[str],
    model: Tokenizer | None,
    trained: Config,
    trained_path: str | None,
) -> Corpus:
    """Open DATA for a model that was `trained` on the folder that is now at `trained_path`.

    The run's own tables have the columns of training, and valid is what training held out.
    """
    if not (data.path and is_raw(data)):
        return open_corpus(data, splits, model)
    direction, here = find_direction(data, model), resolve_data_folder(data).resolve()
    entries = folder_configs(replace(trained.data, path=trained_path, corpus=None))
    entries = [e for e in entries if e.path and expand_home(e.path).resolve() == here]
    is_reverse = False
    if model and trained.data.both_directions and not data.columns:
        listed = [
            find_direction(entry, None if trained.data.corpora else model) for entry in entries
        ]
        # The reverse was made from the forward pairs, and a table may not say which side is which.
        if is_reverse := direction not in listed and direction[::-1] in listed:
            direction = direction[::-1]
    if entries and not data.columns:
        data = replace(data, columns=_columns_in_training(entries, direction))
    if entries:  # It decides whether a table's target is its column `chosen`.
        data = replace(data, preference=trained.data.preference)
    hold_out_of = []
    lacks_valid = "valid" in splits and not DataFolder(data, direction).has_split("valid")
    if lacks_valid and _holds_out_valid(trained):
        run = trained.data
        data = replace(data, train_subset=run.train_subset, both_directions=run.both_directions)
        if (folder := DataFolder(data, direction)).can_hold_out():
            hold_out_of = folder.shards
    if model and is_reverse:
        texts = find_split_texts(here, data, splits, direction, hold_out_of)
        swapped = {name: Bitext(texts[name].target, texts[name].source) for name in splits}
        tokenizer = model.with_languages(*direction[::-1]).with_flags(data)
        return Corpus(tokenizer, encode_splits(swapped, tokenizer))
    corpus = open_corpus(data, splits, model, hold_out_of)
    pairs = {name: replace(split, rejected=None) for name, split in corpus.splits.items()}
    return replace(corpus, splits=pairs)


def _columns_in_training(entries: Sequence[DataConfig], direction: Direction) -> list[str] | None:
    """Find the columns of a direction, or else turn those of the opposite one round."""
    for step in (1, -1):
        source, target = direction[::step]
        for entry in entries:
            if entry.source_lang in (None, source) and entry.target_lang in (None, target):
                return entry.columns and entry.columns[:2][::step]
    return None


def _holds_out_valid(trained: Config) -> bool:
    """Return whether a run kept pairs out of training where a folder had no valid split."""
    data = trained.data
    if trained.validation.disable_validation or data.valid_subsets != ["valid"]:
        return False
    with suppress(UserError):  # The run's other corpora may be gone.
        folders = training_folders(data, None) if data.corpora else []
        return not any(folder.has_split("valid") for folder in folders)
    return False
