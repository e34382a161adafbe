"""Translates lines of text: one result for each, whatever its length and its markup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipetrain.data.corpora.report import warn_of_unknown
from pipetrain.inference.generator import OnProgress, SequenceGenerator, ignore_progress
from pipetrain.inference.lines.parts import LineLayout, Part, divide_line
from pipetrain.inference.lines.restoring import find_readings, join, restore, tagged_phrases
from pipetrain.inference.lines.rules import LineRules
from pipetrain.inference.lost_text import LostText
from pipetrain.inference.text import decode_target
from pipetrain.models.task import Task

_MOST_SOURCES = 4000  # One search holds the ids and scores of all its sources.
_MOST_LINES, _MOST_CHARACTERS = 4000, 2_000_000  # The most that are laid out at once.
_MOST_TRIES = 3


class Translation(NamedTuple):
    text: str
    score: float


class _SourceText(NamedTuple):
    """A text for the model. Equal requests are translated once."""

    source: str
    place: int | str
    """The number of the line, and for samples of the part, which seeds the sampling."""
    may_extend: bool


class _PartResult(NamedTuple):
    """The translations of one request, and what was lost on the way."""

    translations: list[Translation]
    source_is_cut: bool
    output_is_cut: bool
    lost: str


@dataclass
class _PartJob:
    """One part of a line on its way through the model."""

    part: Part
    line: int
    place: int | str
    may_extend: bool
    tries: list[int]
    """For each run, which of its readings the model is given."""
    phrases: dict[int, str] = field(default_factory=dict)
    result: _PartResult = field(init=False)

    @property
    def readings(self) -> list[str]:
        """The text that the model now reads in the place of each run."""
        return [run.readings[n] for run, n in zip(self.part.runs, self.tries, strict=True)]

    def request(self) -> _SourceText:
        return _SourceText(self.part.source(self.readings), self.place, self.may_extend)

    def change_readings(self, is_last_try: bool) -> bool:
        """Move on from the readings that the model has not copied. Return whether there are any."""
        copied = find_readings(self.part, self.readings, self.result.translations[0].text)
        failed = [
            index
            for index, run in enumerate(self.part.runs)
            if index not in copied and self.tries[index] + 1 < len(run.readings)
        ]
        for index in failed:
            last = len(self.part.runs[index].readings) - 1
            self.tries[index] = last if is_last_try else self.tries[index] + 1
        return bool(failed)


class LineTranslator:
    """Translates lines of text. It numbers them across calls, and notes its losses in `lost`."""

    def __init__(
        self,
        task: Task,
        generator: SequenceGenerator,
        extends_limit: bool = False,
        unknown: str = "<unk>",
    ) -> None:
        """With `extends_limit`, a translation that reaches the length limit gets a longer one.

        `unknown` is the text of the unknown token.
        """
        self._task, self._generator, self._rules = task, generator, LineRules(task)
        self._extends_limit, self._unknown = extends_limit, unknown
        self._is_sampling = task.config.generation.sampling
        self.reset()

    def reset(self) -> None:
        """Forget the line count, the losses and the token counts so far."""
        self.lost = LostText()
        self._lines = self._tokens = self._unknown_tokens = 0

    def translate(
        self,
        lines: Sequence[str],
        on_progress: OnProgress = ignore_progress,
        numbers: Sequence[int] | None = None,
    ) -> list[list[Translation]]:
        """Return each line's hypotheses, best first. `numbers` are the lines', counted from 0."""
        if numbers is None:
            numbers = range(self._lines, self._lines + len(lines))
        self._lines += len(lines)
        results = []
        for block in _blocks(lines):
            results += self._translate_block(lines[block], numbers[block], on_progress)
            self._rules.encode.cache_clear()
        return results

    def warn_of_losses(self) -> None:
        """Warn of the lines that were cut or unreadable since the last warning."""
        self.take_losses().warn(self._task.config)

    def take_losses(self) -> LostText:
        """Return the losses so far, and forget them."""
        lost, self.lost = self.lost, LostText()
        return lost

    def warn_of_unknown(self) -> None:
        """Warn if a large share of all the sources' tokens was unknown."""
        warn_of_unknown("the input", self._unknown_tokens / max(self._tokens, 1))

    def _translate_block(
        self, lines: Sequence[str], numbers: Sequence[int], on_progress: OnProgress
    ) -> list[list[Translation]]:
        """Translate lines, and retry with other readings the parts whose markup was not copied."""
        layouts = [
            divide_line(line, self._rules, self._task.tokenizer.source_lang) for line in lines
        ]
        by_line = list(map(self._make_jobs, layouts, numbers))
        jobs = [job for line_jobs in by_line for job in line_jobs]
        progress = _LineProgress(on_progress, len(lines))
        waiting = jobs
        for attempt in range(_MOST_TRIES):
            if attempt:
                is_last = attempt == _MOST_TRIES - 1
                waiting = [job for job in waiting if job.change_readings(is_last)]
            results = self._decode([job.request() for job in waiting], progress)
            for job, result in zip(waiting, results, strict=True):
                job.result = result
        self._translate_phrases(jobs, progress)
        progress.finish()
        for job in jobs:
            self._note_losses(job)
        return list(map(self._join_parts, layouts, by_line))

    def _make_jobs(self, layout: LineLayout, line: int) -> list[_PartJob]:
        """Return a job for each part of a line."""
        jobs, may_extend = [], self._extends_limit and layout.treatment.translates
        for index, part in enumerate(layout.parts):
            place = f"{line}.{index}" if index and self._is_sampling else line
            tries = [0] * len(part.runs)
            jobs.append(_PartJob(part, line, place, may_extend, tries))
        return jobs

    def _translate_phrases(self, jobs: Sequence[_PartJob], progress: "_LineProgress") -> None:
        """Translate each phrase between hidden tags by itself, to find where the tags belong."""
        wanted = [
            (job, index, _SourceText(job.part.prefix + phrase, job.place, may_extend=False))
            for job in jobs
            for index, phrase in tagged_phrases(job.part, job.readings).items()
        ]
        results = self._decode([request for _, _, request in wanted], progress)
        for (job, index, _), result in zip(wanted, results, strict=True):
            job.phrases[index] = result.translations[0].text

    def _decode(
        self, requests: Sequence[_SourceText], progress: "_LineProgress"
    ) -> list[_PartResult]:
        """Return a result for each request, with one search for equal ones."""
        distinct = list(dict.fromkeys(requests))
        results: dict[_SourceText, _PartResult] = {}
        on_progress = progress.counter(len(distinct))
        for first in range(0, len(distinct), _MOST_SOURCES):
            block = distinct[first : first + _MOST_SOURCES]
            results.update(zip(block, self._search(block, on_progress), strict=True))
        return [results[request] for request in requests]

    def _search(
        self, requests: Sequence[_SourceText], on_progress: OnProgress
    ) -> Iterator[_PartResult]:
        """Yield each request's result. An output that is cut may get a longer limit."""
        tokenizer, generator = self._task.tokenizer, self._generator
        readables = [tokenizer.readable(request.source) for request in requests]
        sources = [self._rules.encode(readable.text) for readable in readables]
        prompt_length = tokenizer.vocabulary.source.prompt_length
        self._tokens += sum(len(source) - prompt_length for source in sources)
        self._unknown_tokens += tokenizer.vocabulary.count_unknown(np.concatenate(sources))
        places = [request.place for request in requests]
        outputs = generator.search(sources, on_progress, places, ranked=False)
        is_cut = [generator.is_cut(*pair) for pair in zip(sources, outputs, strict=True)]
        again = [
            index
            for index, request in enumerate(requests)
            if is_cut[index] and request.may_extend and generator.can_extend(sources[index])
        ]
        longer = generator.search(
            [sources[index] for index in again],
            lambda _: on_progress(0),
            [places[index] for index in again],
            ranked=False,
            extended=True,
        )
        for index, hypotheses in zip(again, longer, strict=True):
            # A model that does not end even so is repeating itself, and less of that is better.
            if not generator.is_cut(sources[index], hypotheses, extended=True):
                outputs[index], is_cut[index] = hypotheses, False
        longest = self._task.config.model.max_source_positions
        for source, hypotheses, cut, readable in zip(
            sources, outputs, is_cut, readables, strict=True
        ):
            texts = [
                Translation(decode_target(self._task, tokens, self._unknown), score)
                for tokens, score, _ in hypotheses
            ]
            yield _PartResult(
                texts or [Translation("", 0.0)], len(source) > longest, cut, readable.lost
            )

    def _note_losses(self, job: _PartJob) -> None:
        """Record in `lost` whether the job's source or output was cut, or unreadable."""
        if job.result.source_is_cut:
            self.lost.cut_sources.add(job.line + 1)
        if job.result.output_is_cut:
            self.lost.cut_translations.add(job.line + 1)
        self.lost.note_unreadable(job.line + 1, job.result.lost)

    def _join_parts(self, layout: LineLayout, jobs: Sequence[_PartJob]) -> list[Translation]:
        """Return a line's hypotheses, of which the n-th joins the n-th of each part.

        Its score is the mean of theirs, weighted by the lengths of their sources.
        """
        weights = [1 + sum(map(len, job.part.texts)) for job in jobs]
        hypotheses = []
        for rank in range(max((len(job.result.translations) for job in jobs), default=1)):
            chosen = [job.result.translations[: rank + 1][-1] for job in jobs]
            texts, scores = [text for text, _ in chosen], [score for _, score in chosen]
            if layout.markup:
                is_text = self._rules.is_text
                texts = [
                    restore(job.part, job.readings, text, job.phrases, layout.markup, is_text)
                    for job, text in zip(jobs, texts, strict=True)
                ]
            score = (
                float(np.average(scores, weights=weights)) if len(jobs) > 1 else sum(scores, 0.0)
            )
            hypotheses.append(Translation(join(layout.gaps, texts), score))
        if self._task.config.generation.mbr:  # They are ranked by agreement, not by score.
            return hypotheses
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


class _LineProgress:
    """Turns the sources that the first search has done into a share of a block's lines."""

    def __init__(self, on_progress: OnProgress, lines: int) -> None:
        self._on_progress, self._lines, self._reported = on_progress, lines, 0

    def counter(self, sources: int) -> OnProgress:
        """Return the callback for a search of so many sources."""
        done = 0

        def update(count: int) -> None:
            nonlocal done
            done += count
            self._report(self._lines * done // max(sources, 1))

        return update

    def finish(self) -> None:
        """Report all remaining lines as done."""
        self._report(self._lines)

    def _report(self, lines: int) -> None:
        """Report the increase, if any, that brings the count to `lines`."""
        self._on_progress(max(0, lines - self._reported))
        self._reported = max(lines, self._reported)


def _blocks(lines: Sequence[str]) -> Iterator[slice]:
    """Yield slices of the lines, each small enough to lay out at once."""
    first, characters = 0, 0
    for index, line in enumerate(lines, 1):
        characters += len(line)
        if index == len(lines) or index - first >= _MOST_LINES or characters >= _MOST_CHARACTERS:
            yield slice(first, index)
            first, characters = index, 0
