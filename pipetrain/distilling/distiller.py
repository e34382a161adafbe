"""Has the teacher translate what the run's folder lacks, before the student's data is opened."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipetrain.backends.selection import Placement
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.distilling.corpus import DistilledData, describe_corpus
from pipetrain.distilling.progress import show_teacher_progress
from pipetrain.distilling.run_folder import Origin, RunFolder, teacher_flags
from pipetrain.distilling.sharing import corpus_on_every_rank
from pipetrain.distilling.sources import SourceCorpus, SourceText, find_sources
from pipetrain.distilling.stand_in import stand_in_data
from pipetrain.distilling.teacher import BlockTranslator, Teacher, UnreadableTeacher, open_teacher
from pipetrain.distilling.translations import source_blocks
from pipetrain.inference.generator import OnProgress
from pipetrain.runtime.team import Team
from pipetrain.schema import Config
from pipetrain.system.quiet import without_logging

log = logging.getLogger(__name__)

_TRIAL_PAIRS = 1000


class _Job(NamedTuple):
    """A text to translate, and how far that has come."""

    text: SourceText
    task: str
    key: str
    done: int
    total: int


@dataclass(frozen=True)
class Distiller:
    """Makes a run's distilled corpus. All ranks translate, and the leader reads and writes."""

    config: Config
    team: Team
    placement: Placement
    check_other_text: Callable[[], None]
    """Is called before any work if the text is not the folder's earlier one, and may refuse."""
    check_student: Callable[[DistilledData], None]
    """Is called in the leader with a small stand-in corpus, and may refuse the student's flags."""
    on_start: Callable[[], None]
    """Is called in the leader before the teacher translates."""

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(Path(self.config.checkpoint.save_dir))

    @contextmanager
    def distilled_data(self, student: Tokenizer | None) -> Iterator[DistilledData]:
        """Yield the corpus. The `student`'s tokenizer supplies languages that are not given."""
        data, folder, on_leader = self.config.data, self._folder, self.team.run_on_leader
        validates = not self.config.validation.disable_validation
        stored = on_leader(folder.stored_origin)
        corpora = on_leader(partial(find_sources, data, validates, student, stored.monolingual))
        describe_corpus(data, corpora, folder.corpus)  # A refusal comes before the work.
        self._bring_up_to_date(corpora, stored)
        with corpus_on_every_rank(folder.corpus, self.team) as root:
            yield describe_corpus(data, corpora, root)

    def _bring_up_to_date(self, corpora: Sequence[SourceCorpus], stored: Origin) -> None:
        """Write the corpus, unless the folder has it."""
        data, folder, on_leader = self.config.data, self._folder, self.team.run_on_leader
        by_task = {corpus.task: corpus for corpus in reversed(corpora)}
        teachers, missing = {}, None
        try:
            for name, corpus in by_task.items():
                teachers[name] = open_teacher(self.config, corpus, self.team, self.placement)
            prints = {name: on_leader(teacher.fingerprint) for name, teacher in teachers.items()}
        except UnreadableTeacher as error:
            if stored.flags != teacher_flags(data) or by_task.keys() - stored.teachers.keys():
                raise
            prints, missing = stored.teachers, error
        origin = on_leader(partial(Origin.of, data, corpora, prints))
        if origin.translations != stored.translations:
            on_leader(self.check_other_text)
        is_here = on_leader(partial(folder.holds, origin, corpora))
        jobs = [] if is_here else on_leader(partial(self._list_jobs, origin, corpora))
        if any(job.done < job.total for job in jobs):
            if missing:
                raise missing
            on_leader(partial(self._try_student, corpora))
            self._translate(jobs, teachers)
        else:
            gone = f", and {data.teacher} cannot be read now" if missing else ""
            log.info(f"the teacher has translated this text before{gone}")
        if not is_here:
            on_leader(partial(folder.write_corpus, origin, corpora))
        log.info(f"the student trains on {folder.corpus}")

    def _list_jobs(self, origin: Origin, corpora: Sequence[SourceCorpus]) -> list[_Job]:
        """List each different text once, with what the folder or the cache has of it."""
        jobs = {}
        for corpus in corpora:
            for text in corpus.texts:
                if (key := origin.key(text, corpus)) not in jobs:
                    total = sum(1 for _ in read_lines(text.path))
                    jobs[key] = text, corpus.task, total
        return [
            _Job(text, task, key, self._folder.translations(key).resume(total), total)
            for key, (text, task, total) in jobs.items()
        ]

    def _try_student(self, corpora: Sequence[SourceCorpus]) -> None:
        """Meet the refusals that need the student's tokenizer before the teacher's long work."""
        with stand_in_data(self.config.data, corpora, _TRIAL_PAIRS) as sample, without_logging():
            self.check_student(sample)

    def _translate(self, jobs: Sequence[_Job], teachers: dict[str, Teacher]) -> None:
        """Finish the jobs, with one task's teacher in memory at a time."""
        done, total = sum(job.done for job in jobs), sum(job.total for job in jobs)
        earlier = f", and has done {done:,} before" if done else ""
        log.info(f"{self.config.data.teacher} translates {total:,} sentences{earlier}")
        self.team.run_on_leader(self.on_start)
        with show_teacher_progress(self.config.common, total, done) as on_progress:
            for task, teacher in teachers.items():
                todo = [job for job in jobs if job.task == task and job.done < job.total]
                if todo:
                    teacher.run(partial(self._finish_jobs, todo, on_progress))

    def _finish_jobs(
        self, jobs: Sequence[_Job], on_progress: OnProgress, translate: BlockTranslator
    ) -> None:
        """Translate the rest of each text, and save every block as it is done."""
        on_leader = self.team.run_on_leader
        for job in jobs:
            blocks, first = source_blocks(job.text.path, job.done), job.done
            while lines := on_leader(partial(next, blocks, list[str]())):
                targets = translate(lines, first, on_progress)
                on_leader(partial(self._save_block, job, targets))
                first += len(lines)
            on_leader(partial(self._copy_to_cache, job))

    def _save_block(self, job: _Job, targets: Sequence[str | None]) -> None:
        job.text.check_unchanged()
        self._folder.translations(job.key).append(targets)

    def _copy_to_cache(self, job: _Job) -> None:
        self._folder.translations(job.key).copy_to_cache()
