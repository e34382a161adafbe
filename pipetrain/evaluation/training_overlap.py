"""Finds the text that a model was trained on, to tell how much of a test set it has seen."""

import os
from dataclasses import replace

from pipetrain.data.corpora.split import Split
from pipetrain.data.overlap import Overlap, find_overlap
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.inference.session import Member, Session
from pipetrain.schema import Config
from pipetrain.schema.paths import hide_path, is_hidden
from pipetrain.system.quiet import without_logging


def training_overlap(session: Session, split: Split, tokenizer: Tokenizer) -> Overlap | None:
    """Return the lines that any of the session's models has seen, or None if that is unknown."""
    runs: list[Config] = []
    for member in session.members:
        if not member.checkpoint.progress.run and not member.checkpoint.progress.num_updates:
            return None  # A published model.
        run = _with_present_data(session, member)
        if all(run.data != other.data for other in runs):
            runs.append(run)
    try:
        with without_logging():
            return find_overlap(runs, split, tokenizer)
    except (UserError, OSError):
        return None


def _with_present_data(session: Session, member: Member) -> Config:
    """Return a run's config with its DATA where that now is, as far as that is known."""
    run, path, named = (
        member.checkpoint.config,
        session.training_data(member),
        session.config.data.path,
    )
    if member.checkpoint.is_from_fairseq:  # It needs DATA for its dictionaries.
        path = named
    elif named and is_hidden(path):
        is_the_same = hide_path(os.path.realpath(named)) == member.checkpoint.progress.data_path
        path = named if is_the_same else path
    return replace(run, data=replace(run.data, path=path))
