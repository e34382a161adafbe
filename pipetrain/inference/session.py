"""Opens a trained model, or an ensemble, and sets it up on its lanes."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.backends.selection import Placement, place_stages
from pipetrain.checkpoints.compatibility import (
    check_dictionaries,
    check_factory,
    check_same_direction,
)
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.corpora.report import log_corpus_stats
from pipetrain.data.corpora.split import Corpus
from pipetrain.data.corpus_prefixes import has_corpus_prefixes
from pipetrain.data.evaluation_data import open_as_trained
from pipetrain.data.opening import find_direction
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import RunError, UserError
from pipetrain.inference.job import inference_job
from pipetrain.inference.run_defaults import complete_prefix, complete_reverse_direction
from pipetrain.inference.settings import (
    decoding_config,
    given_quantize,
    given_use_ema,
    may_extend_length_limit,
)
from pipetrain.inference.tokenizing import (
    check_languages,
    check_room_for_text,
    resolve_tokenizer,
)
from pipetrain.loading.models import ensemble_member_names, open_model, resolve_checkpoint
from pipetrain.models.ensemble import ensemble_weights
from pipetrain.models.task import Task
from pipetrain.models.tuned_weights import merge_adapters, stored_new_rows
from pipetrain.models.tuning import for_decoding
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.memory import is_out_of_gpu_memory
from pipetrain.runtime.team import Team, run_leader_first
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config, DataConfig, ModelConfig
from pipetrain.schema.paths import is_hidden

log = logging.getLogger(__name__)


def place_for_inference(config: Config) -> Placement:
    """Place the stages. Tasks of torchrun or srun each work alone, unless the backend is native."""
    return place_stages(config, alone=config.pipeline.backend != "native", cpu_lanes=1)


@dataclass(frozen=True)
class Member:
    """One of the models that MODEL names."""

    name: str
    path: str
    checkpoint: Checkpoint

    def model(self, factory: str | None, quantize: str | None) -> ModelConfig:
        """Return the model's config for decoding, with no code but `factory`."""
        model = for_decoding(self.checkpoint.config.model, quantize)
        return replace(model, factory=factory if model.origin.is_custom else None)

    def check_direction(self, tokenizer: Tokenizer, other: str) -> None:
        """Refuse this model if its direction is not that of `tokenizer`, the model `other`'s."""
        advice = "Name models of one direction."
        check_same_direction(self.checkpoint, self.name, tokenizer, other, advice)


@dataclass(frozen=True)
class Session:
    """An opened MODEL with the command's settings, which makes the task, corpus and engine."""

    config: Config
    """The user's settings, over the first member's model and its way of decoding."""
    members: Sequence[Member]
    team: Team
    placement: Placement
    factory: str | None
    """The value of --model-factory, which is the only code that may be run."""
    use_ema: bool | None
    """Whether to take the moving averages. None leaves that to each member."""
    given: Collection[str]
    """The keys that the user has set."""
    as_trained: bool
    """Whether decoding defaults to the run's settings, and not to fairseq-generate's."""

    @property
    def extends_limit(self) -> bool:
        """Whether a translation that reaches the length limit is tried with a longer one."""
        return may_extend_length_limit(self.config.generation, self.given)

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint of the member whose tokenizer is used."""
        return self._primary.checkpoint

    @property
    def path(self) -> str:
        return ":".join(member.path for member in self.members)

    @property
    def _primary(self) -> Member:
        """The member whose tokenizer is used: the first that is not from fairseq, if any."""
        return next((m for m in self.members if not m.checkpoint.is_from_fairseq), self.members[0])

    def task(self) -> Task:
        """Return the task for plain text, with the model's own tokenizer."""
        primary = self._primary
        find = partial(resolve_tokenizer, primary.checkpoint, self.config.data, primary.name)
        return self.task_with_tokenizer(self.team.run_on_leader(find))

    def task_for_direction(self, languages: DataConfig, text: str) -> Task:
        """Return `task`, and refuse a model that cannot translate `text` in these languages.

        The error has only the cause, since the usual advice names another command's flags.
        """
        try:
            task = self.task()
            for member in self.members:
                check_same_direction(member.checkpoint, member.name, languages, text, "")
            task.tokenizer.encode_source("a")  # This finds that no prefix asks for the direction.
        except UserError as error:
            raise UserError(re.split(r"(?<=\.)\s", str(error))[0]) from None
        return task

    def task_with_tokenizer(self, tokenizer: Tokenizer) -> Task:
        """Return the task for a given tokenizer, whose ids every member must read and write."""
        source, target, primary = tokenizer.source_lang, tokenizer.target_lang, self._primary
        data = replace(self.config.data, source_lang=source, target_lang=target)
        for member in self.members:
            if member is not primary:
                member.check_direction(tokenizer, primary.name)
            if member.checkpoint.is_from_fairseq:
                check_dictionaries(member.checkpoint, tokenizer, member.name)
            elif member is not primary:
                member_tokenizer = resolve_tokenizer(member.checkpoint, data, member.name)
                if not _are_interchangeable(member_tokenizer, tokenizer):
                    raise UserError(
                        f"{member.name} and {primary.name} differ in their vocabulary or source "
                        "prefix or prompt, and an ensemble needs one. Train them on the same "
                        "prepared data."
                    )
        check_room_for_text(tokenizer, self.config.model)
        generation = self.config.generation
        if self.as_trained and not (generation.remove_bpe or "generation.remove_bpe" in self.given):
            generation.remove_bpe = tokenizer.subword_mark
        return Task(self.config, tokenizer)

    def corpus(self, splits: Sequence[str]) -> Corpus:
        """Open splits of DATA, which is the run's own unless another is named."""
        data, model, tokenizer = self.config.data, self.config.model, self.checkpoint.tokenizer
        if not data.path and (corpora := data.corpora or self.checkpoint.config.data.corpora):
            paths = ", ".join(corpus["path"] for corpus in corpora)
            raise UserError(
                f"the run mixed {'several corpora' if is_hidden(paths) else paths}. Give one of "
                "them as DATA, and its languages with -s and -t."
            )
        if not data.path and tokenizer:
            data.path = self.training_data()
            if is_hidden(data.path):
                raise UserError(
                    f"{self._primary.name} is outside its run's folder, and does not say where the "
                    "run's data is. Give that folder as DATA."
                )
            log.info(f"DATA is {data.path}, as in training")
        data = complete_reverse_direction(self.checkpoint, data)
        if tokenizer:
            check_languages(tokenizer, data, self._primary.name)
            if has_corpus_prefixes(self.checkpoint.config.data):
                data = complete_prefix(self.checkpoint, data, find_direction(data, tokenizer))
        trained, trained_path = self.checkpoint.config, self.training_data()
        corpus = run_leader_first(
            self.team, lambda: open_as_trained(data, splits, tokenizer, trained, trained_path)
        )
        limits = model.max_source_positions, model.max_target_positions
        log_corpus_stats(corpus, "", *limits, data.truncate_source)
        return corpus

    def training_data(self, member: Member | None = None) -> str | None:
        """Return the path of the run's DATA from any working folder, even if both have moved."""
        member = member or self._primary
        stored = member.checkpoint.config
        if not stored.data.path:
            return None
        folder = Path(member.path).absolute().parent
        save_dir = Path(stored.checkpoint.save_dir).parts
        started_in = folder.parts[: len(folder.parts) - len(save_dir)]
        places = [member.checkpoint.progress.data_path, stored.data.path]
        if (*started_in, *save_dir) == folder.parts:
            places.insert(0, str(Path(*started_in, stored.data.path)))
        return next((place for place in places if place and Path(place).is_dir()), places[-1])

    @contextmanager
    def engine(self, task: Task) -> Iterator[Engine]:
        """Start the lanes, load the weights, and yield the engine."""
        tasks, weights = [], list[TensorSource]()
        quantize = given_quantize(self.config, self.given)
        for member in self.members:
            config = replace(task.config, model=member.model(self.factory, quantize))
            stored = member.checkpoint.weights_to_use(member.name, self.use_ema)
            if config.model.is_quantized:
                new_rows = self.team.run_on_leader(partial(stored_new_rows, stored))
                tasks.append(Task(config, task.tokenizer, new_rows))
                weights.append(stored)
            else:
                tasks.append(Task(config, task.tokenizer))
                trained = replace(tasks[-1].family, config=member.checkpoint.config.model)
                weights.append(merge_adapters(stored, trained))
        with closing(self._start(tasks)) as engine:
            engine.log_device_findings()
            engine.load(ensemble_weights(weights) if len(weights) > 1 else weights[0])
            yield engine

    def _start(self, tasks: Sequence[Task]) -> Engine:
        """Start the members' lanes, which make room for their weights."""
        job = inference_job(tasks, self.placement.places)
        try:
            return load_backend(self.placement.backend).start(job, self.team)
        except RunError as error:
            if not is_out_of_gpu_memory(error):
                raise
            remedy = "" if job.dtype else "--bf16 or --fp16, which halve them, or "
            if not self.config.model.is_quantized:
                remedy = f"--quantize int8 or nf4, {remedy or 'or '}"
            raise RunError(
                f"the weights of {self.path} do not fit in the GPU's memory.\n  Try {remedy}more "
                "--pipeline-devices. `pipetrain plan --path MODEL` shows what is needed."
            ) from error


@contextmanager
def open_sessions(
    names: Sequence[str],
    config: Config,
    given: Collection[str],
    placement: Placement,
    as_trained: bool = True,
) -> Iterator[list[Session]]:
    """Yield a session for each MODEL, all in one team, with the settings of `decoding_config`."""
    with load_backend(placement.backend).join(config.pipeline.timeout) as team:
        models = [team.run_on_leader(partial(open_members, name, config.data)) for name in names]
        yield make_sessions(models, config, given, placement, team, as_trained)


def make_sessions(
    models: Sequence[Sequence[Member]],
    config: Config,
    given: Collection[str],
    placement: Placement,
    team: Team,
    as_trained: bool = True,
) -> list[Session]:
    """Return a session for each opened MODEL, in a team that has met already."""
    everyone, factory = list(chain.from_iterable(models)), config.model.origin.factory
    custom = [member for member in everyone if member.checkpoint.config.model.origin.is_custom]
    for member in custom or everyone:
        stored = member.checkpoint.config.model
        check_factory(stored, config.model, member.name, "Leave --model-factory out.")
    sessions, use_ema = [], given_use_ema(config, given)
    quantize = given_quantize(config, given)
    for members in models:
        configs = [replace(m.checkpoint.config, model=m.model(factory, quantize)) for m in members]
        settings = decoding_config(config, given, configs, as_trained)
        data, stored_data = settings.data, configs[0].data
        are_from_fairseq = all(member.checkpoint.is_from_fairseq for member in members)
        if are_from_fairseq and not (data.source_lang or data.target_lang):
            data.source_lang = stored_data.source_lang
            data.target_lang = stored_data.target_lang
        sessions.append(
            Session(settings, members, team, placement, factory, use_ema, given, as_trained)
        )
    return sessions


@contextmanager
def open_session(
    name: str, config: Config, given: Collection[str], placement: Placement
) -> Iterator[Session]:
    """Yield the session of one MODEL."""
    with open_sessions([name], config, given, placement) as (session,):
        yield session


def open_members(name: str, data: DataConfig) -> list[Member]:
    """Open each model that `A:B` names."""
    paths = [(member, resolve_checkpoint(member)) for member in ensemble_member_names(name)]
    return [Member(member, path, open_model(path, data=data)) for member, path in paths]


def _are_interchangeable(one: Tokenizer, other: Tokenizer) -> bool:
    """Return whether two tokenizers give the same ids, so that their models can be an ensemble."""
    return (
        one.same_tokens(other)
        and one.source_prefix == other.source_prefix
        and one.prompt == other.prompt
        and one.vocabulary == other.vocabulary
    )
