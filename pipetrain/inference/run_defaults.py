"""The language and the prefix that a decoding command leaves out, taken from the model's run."""

import logging
import os
from dataclasses import replace

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.corpus_prefixes import default_prefix, has_corpus_prefixes
from pipetrain.data.folders import folder_configs
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.data.tokenizers.languages import same_language
from pipetrain.schema import DataConfig
from pipetrain.schema.paths import hide_path
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)


def complete_reverse_direction(checkpoint: Checkpoint, data: DataConfig) -> DataConfig:
    """Add the other language where -s or -t alone asks for a reverse of --both-directions."""
    tokenizer, trained = checkpoint.tokenizer, checkpoint.config.data
    if not (tokenizer and trained.both_directions) or (data.source_lang and data.target_lang):
        return data
    forward = _forward_directions(tokenizer, trained)
    side, asked = (0, data.source_lang) if data.source_lang else (1, data.target_lang)
    if not asked or any(same_language(asked, direction[side]) for direction in forward):
        return data
    for target, source in forward:
        if same_language(asked, (source, target)[side]):
            return replace(data, source_lang=source, target_lang=target)
    return data


def warn_of_lost_reverse(checkpoint: Checkpoint, direction: Direction, name: str) -> None:
    """Warn of a direction that the model `name` learned only for --both-directions-epochs."""
    tokenizer, trained = checkpoint.tokenizer, checkpoint.config.data
    progress, last = checkpoint.progress, trained.both_directions_epochs
    if not (tokenizer and last and (progress.epoch, progress.batches_done) > (last + 1, 0)):
        return
    forward = _forward_directions(tokenizer, trained)
    if direction not in forward and direction[::-1] in forward:
        log.warning(
            f"{name} learned {' to '.join(direction)} only until epoch {last}, and may have lost "
            "it. A run with --both-directions in the place of --both-directions-epochs keeps it."
        )


def _forward_directions(tokenizer: Tokenizer, trained: DataConfig) -> list[Direction]:
    """List the directions of a run's corpora, with the model's default first."""
    return [(tokenizer.source_lang, tokenizer.target_lang)] + [
        (entry.source_lang, entry.target_lang)
        for entry in folder_configs(trained)
        if entry.source_lang and entry.target_lang
    ]


def complete_prefix(checkpoint: Checkpoint, data: DataConfig, direction: Direction) -> DataConfig:
    """Add the prefix that DATA had in training, or else the run's first for this direction."""
    tokenizer, trained = checkpoint.tokenizer, checkpoint.config.data
    if data.source_prefix is not None or not (tokenizer and has_corpus_prefixes(trained)):
        return data
    corpora = folder_configs(trained)
    if data.path and trained.corpora:
        corpora = _corpora_at(data.path, corpora, checkpoint.progress.data_path) or corpora
    return replace(data, source_prefix=default_prefix(corpora, direction, tokenizer))


def _corpora_at(path: str, corpora: list[DataConfig], absolute_paths: str) -> list[DataConfig]:
    """Return the corpora in the folder `path`. `absolute_paths` has theirs, with colons between."""
    here, places = os.path.realpath(expand_home(path)), absolute_paths.split(":")
    if (
        len(places) == len(corpora) and here in places
    ):  # The run may have had another working folder.
        return [corpus for corpus, place in zip(corpora, places, strict=True) if place == here]
    return [
        corpus
        for corpus in corpora
        if corpus.path == hide_path(here) or os.path.realpath(corpus.path or "") == here
    ]
