"""Opens the model of `prepare --filter-model`, and has it score the training pairs."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from pipetrain.backends import load_backend
from pipetrain.cli.reading import BLOCK_LINES
from pipetrain.cli.sessions import show_progress
from pipetrain.data.corpora.prepared import dictionary_languages
from pipetrain.data.corpora.report import warn_of_unknown
from pipetrain.data.preparing.filtering import ModelFilter
from pipetrain.data.preparing.vocabulary import is_segmented
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.distilling.teacher import Teacher
from pipetrain.errors import UserError
from pipetrain.inference.forced import Scorer
from pipetrain.inference.session import (
    Member,
    Session,
    make_sessions,
    open_members,
    place_for_inference,
)
from pipetrain.models.task import Task
from pipetrain.schema import KEYS, Config, DataConfig, complete_config, with_settings

_MODEL_KEYS = ("common.cpu", "common.log_format", "model.factory", "data.lang_codes")
_SEGMENTING_KEYS = ("data.bpe", "data.bpe_codes", "data.sentencepiece_model", "data.tokenizer")


def open_filter(config: Config, stack: ExitStack, langs: Direction) -> ModelFilter:
    """Open --filter-model as `score` would, and refuse one that does not serve the languages.

    The weights stay on the disk until it scores. It can be used until `stack` is closed.
    """
    name, keep, (source, target) = config.data.filter_model, config.data.keep, langs
    assert name and keep
    languages = DataConfig(source_lang=source, target_lang=target)
    try:
        members = open_members(name, languages)
    except UserError as error:
        raise UserError(f"--filter-model: {error}") from None
    settings = _model_settings(config, members, langs)
    scoring = with_settings(Config(), settings)
    complete_config(scoring)
    placement = place_for_inference(scoring)
    team = stack.enter_context(load_backend(placement.backend).join(scoring.pipeline.timeout))
    (session,) = make_sessions([members], scoring, settings.keys(), placement, team)
    try:
        task = session.task_for_direction(languages, "the text")
    except UserError as cause:
        raise UserError(
            f"--filter-model cannot score {source} to {target}: {cause}\n  Name a model with which "
            f"this works: pipetrain translate --path MODEL -s {source} -t {target}"
        ) from None
    return ModelFilter(Teacher(session, task).fingerprint(), keep, partial(_score, session, task))


def _model_settings(
    config: Config, members: Sequence[Member], langs: Direction
) -> dict[str, object]:
    """Return the keys that `score` would be given. The others are for the new vocabulary."""
    settings = {name: KEYS[name].get(config) for name in _MODEL_KEYS}
    settings["data.source_lang"], settings["data.target_lang"] = langs
    if all(member.checkpoint.is_from_fairseq for member in members):
        data, folder = config.data, Path(members[0].path).absolute().parent
        if not set(langs) <= set(dictionary_languages(folder)):
            raise UserError(
                f"--filter-model {members[0].name} comes from fairseq, which keeps dictionaries "
                f"with the data. Copy its dict.{langs[0]}.txt and dict.{langs[1]}.txt beside it."
            )
        settings["data.path"] = str(folder)
        if data.bpe_codes or data.sentencepiece_model or data.tokenizer:
            settings |= {name: KEYS[name].get(config) for name in _SEGMENTING_KEYS}
    return {name: value for name, value in settings.items() if value is not None}


def _score(
    session: Session, task: Task, pairs: Iterator[tuple[str, str]], count: int
) -> np.ndarray:
    """Return each target's mean log-probability for a token, or minus infinity if too long."""
    tokenizer, means = task.tokenizer, np.empty(count, np.float32)
    done = tokens = unknown = 0
    bar = show_progress(task.config.common, "filtering", lambda: count)
    with session.engine(task) as engine, bar as on_progress:
        scorer = Scorer(task, engine)
        while block := list(itertools.islice(pairs, BLOCK_LINES)):
            if not done:
                _check_plain_text(task, [source for source, _ in block])
            sources = [tokenizer.encode_source(tokenizer.readable(line).text) for line, _ in block]
            targets = [tokenizer.encode_target(line) for _, line in block]
            tokens += sum(len(ids) - tokenizer.vocabulary.source.prompt_length for ids in sources)
            unknown += tokenizer.vocabulary.count_unknown(np.concatenate(sources))
            log_probs = scorer.score(sources, targets, on_progress)
            means[done : done + len(block)] = [fmean(row) if row else -np.inf for row in log_probs]
            done += len(block)
    warn_of_unknown("the text that --filter-model reads", unknown / max(tokens, 1))
    return means


def _check_plain_text(task: Task, sources: list[str]) -> None:
    """Refuse text in subwords, unless the model reads those."""
    if task.tokenizer.subword_method != "none" and is_segmented(sources):
        raise UserError(
            "the training text is split into subwords already, but --filter-model reads plain "
            "text. Give the corpus as plain text."
        )
