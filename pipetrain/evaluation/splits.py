"""Translates a split of a corpus, to score it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.split import Split
from pipetrain.errors import UserError
from pipetrain.evaluation.metrics import MetricSettings
from pipetrain.evaluation.scores import (
    Translations,
    prepare_to_score,
    read_references,
    unknown_word,
)
from pipetrain.inference.generator import OnProgress, SequenceGenerator
from pipetrain.inference.lines.translator import LineTranslator
from pipetrain.inference.lost_text import LostText
from pipetrain.inference.text import decode_source_without_prefix, decode_target
from pipetrain.models.task import Task
from pipetrain.schema import Config

_TRIAL_LINES = 3


def scored_lines(config: Config, sources: Sentences, targets: Sentences | None) -> list[int]:
    """Return all line numbers but those that --skip-invalid-size-inputs-valid-test leaves out."""
    model, keep = config.model, np.ones(len(sources), dtype=bool)
    if not config.data.skip_invalid_size_inputs_valid_test:
        return list(range(len(sources)))
    if not config.data.truncate_source:
        keep &= sources.sizes <= model.max_source_positions
    if targets is not None:
        keep &= targets.sizes <= model.max_target_positions
    if not keep.any():
        raise UserError(
            f"every pair exceeds the limits of {model.max_source_positions} source and "
            f"{model.max_target_positions} target tokens, so nothing is left to score. Leave out "
            "--skip-invalid-size-inputs-valid-test."
        )
    return np.flatnonzero(keep).tolist()


def translate_for_scoring(
    task: Task,
    generator: SequenceGenerator,
    split: Split,
    on_progress: OnProgress,
    extends_limit: bool = False,
    as_ids: bool = False,
) -> tuple[Translations, LostText]:
    """Translate the split as `translate` would its text, or with `as_ids` as fairseq would.

    Data from fairseq-preprocess has no text. Its sources are read as they are, if they fit.
    """
    tokenizer, generation = task.tokenizer, task.config.generation
    prepare_to_score(split, tokenizer, generation)
    numbers, unknown = scored_lines(task.config, split.source, split.target), unknown_word(split)
    if as_ids:
        in_text = []
    elif split.references() is None and generation.split_sentences is not True:
        longest = task.config.model.max_source_positions
        in_text = [line for line in numbers if split.source.sizes[line] > longest]
    else:
        in_text = numbers

    hypotheses, lost = {}, LostText()
    if in_text:
        lines = _source_text(task, split, in_text)
        line_translator = LineTranslator(task, generator, extends_limit, unknown)
        results = line_translator.translate(lines, on_progress, in_text)
        hypotheses = {line: best.text for line, (best, *_) in zip(in_text, results, strict=True)}
        lost = line_translator.lost

    in_ids = [line for line in numbers if line not in hypotheses]
    outputs = generator.search([split.source[line] for line in in_ids], on_progress, in_ids)
    for line, output in zip(in_ids, outputs, strict=True):
        hypotheses[line] = decode_target(task, output[0].tokens if output else [], unknown)
        if generator.is_cut(split.source[line], output):
            lost.cut_translations.add(line + 1)

    references = read_references(split, tokenizer, generation)
    sides = [hypotheses[line] for line in numbers], [references[line] for line in numbers]
    text = Translations.from_text(*sides, tokenizer, generation)
    return replace(text, sources=_joined_sources(task, split, numbers), lines=numbers), lost


def check_scoring(task: Task, split: Split, metrics: MetricSettings) -> None:
    """Try the metrics on a split's first references, so that no work is lost to one that fails."""
    references = read_references(split, task.tokenizer, task.config.generation)[:_TRIAL_LINES]
    metrics.try_out(references, _joined_sources(task, split, range(len(references))))


def _source_text(task: Task, split: Split, lines: Iterable[int]) -> list[str]:
    """Return these sources as they were given, or else as their ids spell them."""
    if texts := split.sources():
        return [texts[line] for line in lines]
    return [decode_source_without_prefix(task.tokenizer, split.source[line]) for line in lines]


def _joined_sources(task: Task, split: Split, lines: Iterable[int]) -> list[str]:
    """Return these sources for a reader, with subwords joined as the translations' are."""
    mark = task.config.generation.remove_bpe
    texts = _source_text(task, split, lines)
    return [task.tokenizer.postprocess(text, remove_bpe=mark) for text in texts]
