"""A teacher, set up for one direction and prefix: what identifies it, and how it translates."""

import gc
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from pipetrain.backends.selection import Placement
from pipetrain.data.caching.staging import fingerprint
from pipetrain.data.corpora.prepared import dictionary_languages
from pipetrain.data.preparing.vocabulary import is_segmented
from pipetrain.data.text import read_lines
from pipetrain.distilling.sources import SourceCorpus
from pipetrain.distilling.task_flags import known_codes, known_prefix
from pipetrain.errors import UserError
from pipetrain.inference.generator import OnProgress, SequenceGenerator
from pipetrain.inference.lines.translator import LineTranslator
from pipetrain.inference.session import Member, Session, make_sessions, open_members
from pipetrain.inference.settings import given_quantize
from pipetrain.models.task import Task
from pipetrain.runtime.memory import return_freed_memory
from pipetrain.runtime.team import Team
from pipetrain.schema import KEYS, Config, DataConfig, complete_config, with_settings

_MACHINE_KEYS = (
    *("common.cpu", "common.log_format", "pipeline.backend", "pipeline.timeout"),
    *("pipeline.data_parallel", "pipeline.share_devices"),
)
_SEGMENTING_KEYS = ("data.bpe", "data.bpe_codes", "data.sentencepiece_model", "data.tokenizer")
_SAMPLE_LINES = 1000

BlockTranslator = Callable[[Sequence[str], int, OnProgress], list[str | None]]
"""A function of some lines and the first one's number. None is a translation that was cut off."""


class UnreadableTeacher(UserError):
    """The teacher's files are missing or damaged."""


@dataclass(frozen=True)
class Teacher:
    """An opened model or ensemble. Its weights are on the disk until it translates."""

    session: Session
    task: Task

    def fingerprint(self) -> str:
        """Hash all that a translation depends on, besides its source. The leader calls this."""
        session, config = self.session, self.task.config
        quantize = given_quantize(config, session.given)
        members = [
            (
                _changed_settings(Config(model=member.model(session.factory, quantize))),
                _weights_checksum(member),
            )
            for member in session.members
        ]
        search = _changed_settings(Config(model=config.model, generation=config.generation))
        tokenizer = self.task.tokenizer.to_files()
        return fingerprint(members, search, config.data.truncate_source, tokenizer)

    @contextmanager
    def _line_translator(self) -> Iterator[LineTranslator]:
        with self.session.engine(self.task) as engine:
            generator = SequenceGenerator(self.task, engine)
            yield LineTranslator(self.task, generator, self.session.extends_limit)

    def run(self, work: Callable[[BlockTranslator], None]) -> None:
        """Load the weights on the run's lanes, call `work`, and give their memory back."""
        with self._line_translator() as translator:
            work(partial(_translate_block, translator))
            if self.session.team.is_leader:
                translator.warn_of_unknown()
        del translator
        gc.collect()
        return_freed_memory("cpu")
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.max_memory_allocated(gpu):
                return_freed_memory(f"cuda:{gpu}")
                torch.cuda.reset_peak_memory_stats(gpu)  # The student reports its own peak.


def open_teacher(
    student: Config, corpus: SourceCorpus, team: Team, placement: Placement
) -> Teacher:
    """Open --teacher for a corpus, as `translate` would. Refuse one that cannot translate it."""
    name, (source, target) = student.data.teacher or "", corpus.direction
    languages = DataConfig(source_lang=source, target_lang=target)
    try:
        members = team.run_on_leader(partial(open_members, name, languages))
    except UserError as error:
        raise UnreadableTeacher(f"--teacher: {error}") from None
    settings = team.run_on_leader(partial(_teacher_settings, student, corpus, members))
    config = with_settings(Config(), settings)
    complete_config(config)
    lanes = replace(placement, places=list(dict.fromkeys(placement.places)))
    (session,) = make_sessions([members], config, settings.keys(), lanes, team)
    try:
        task = session.task_for_direction(languages, "DATA")
    except UserError as cause:
        raise UserError(
            f"--teacher cannot translate {source} to {target}: {cause}\n  Name a model with which "
            f"this works: pipetrain translate --path MODEL -s {source} -t {target}"
        ) from None
    _keep_form_of_text(task, corpus, team.run_on_leader(partial(_sample_sources, corpus)))
    if placement.backend != "native":  # Each rank needs a stage, but a lane may stay unused.
        lanes = replace(lanes, places=lanes.places[: len(task.blocks())])
    return Teacher(replace(session, placement=lanes), task)


def _teacher_settings(
    student: Config, corpus: SourceCorpus, members: Sequence[Member]
) -> dict[str, object]:
    """Return the keys that `translate` would be given: few of the student's are the teacher's."""
    settings = {name: KEYS[name].get(student) for name in _MACHINE_KEYS}
    settings["data.source_lang"], settings["data.target_lang"] = corpus.direction
    settings["data.source_prefix"] = known_prefix(members[0].checkpoint, corpus, student.data)
    settings["data.lang_codes"] = known_codes(members[0].checkpoint, corpus, student.data)
    settings["generation.beam"] = student.data.teacher_beam
    settings["model.quantize"] = student.data.teacher_quantize
    if any(member.checkpoint.config.model.origin.is_custom for member in members):
        settings["model.factory"] = student.model.factory
    if all(member.checkpoint.is_from_fairseq for member in members):
        settings["data.path"] = str(_dictionary_folder(corpus, members[0]))
        if student.data.bpe_codes or student.data.sentencepiece_model or student.data.tokenizer:
            settings |= {name: KEYS[name].get(student) for name in _SEGMENTING_KEYS}
    return {name: value for name, value in settings.items() if value is not None}


def _dictionary_folder(corpus: SourceCorpus, member: Member) -> Path:
    """Find a fairseq model's dictionaries: beside it, as it is published, or else in DATA."""
    for folder in (Path(member.path).absolute().parent, corpus.folder):
        if set(corpus.direction) <= set(dictionary_languages(folder)):
            return folder
    names = " and ".join(f"dict.{lang}.txt" for lang in corpus.direction)
    raise UserError(
        f"--teacher {member.name} comes from fairseq, which keeps dictionaries with the data. "
        f"Copy its {names} beside it, or give the folder that it was trained on as DATA."
    )


def _sample_sources(corpus: SourceCorpus) -> list[str]:
    return list(itertools.islice(read_lines(corpus.texts[0].path), _SAMPLE_LINES))


def _keep_form_of_text(task: Task, corpus: SourceCorpus, sample: list[str]) -> None:
    """Have the teacher leave its output tokenised or segmented where the references are."""
    generation, reads_subwords = task.config.generation, task.tokenizer.subword_method == "none"
    generation.detok = None
    has_pieces = sum(line.startswith("\u2581") for line in sample) > len(sample) / 2
    if not (is_segmented(sample) or has_pieces):
        return
    if not reads_subwords:
        raise UserError(
            f"{corpus.texts[0].name} is split into subwords already, but --teacher reads plain "
            "text. Give the corpus as plain text, or with a prepared folder its --bpe-codes or "
            "--sentencepiece-model."
        )
    generation.remove_bpe = None


def _translate_block(
    translator: LineTranslator, lines: Sequence[str], first: int, on_progress: OnProgress
) -> list[str | None]:
    """Translate lines. One gives None if its source or its translation was cut."""
    numbers = range(first, first + len(lines))
    results = translator.translate(lines, on_progress, numbers)
    lost = translator.take_losses()
    cut = lost.cut_sources | lost.cut_translations
    return [
        None if number + 1 in cut else hypotheses[0].text
        for number, hypotheses in zip(numbers, results, strict=True)
    ]


def _changed_settings(config: Config) -> dict[str, object]:
    """Return the keys that differ from their defaults, so that a new key changes no hash."""
    values = {name: key.get(config) for name, key in sorted(KEYS.items())}
    return {name: value for name, value in values.items() if value != KEYS[name].default}


def _weights_checksum(member: Member) -> str:
    """Hash the weights that a model decodes with, a piece at a time."""
    weights, digest = member.checkpoint.weights_to_use(member.name), hashlib.sha256()
    for key in sorted(weights.specs):
        digest.update(ascii((key, weights.specs[key])).encode())
        for piece in weights.pieces(key):
            digest.update(piece.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
