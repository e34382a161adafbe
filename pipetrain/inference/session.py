"""Setting a trained model, or an ensemble, up on its lanes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.backends.placing import Placement, place_stages
from pipetrain.checkpoints.fit import check_dictionaries, check_factory, check_same_direction
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.corpora.report import report
from pipetrain.data.corpora.split import Corpus
from pipetrain.data.evaluation_data import open_as_trained
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.inference.settings import asked_for_ema, may_extend_limit, with_stored
from pipetrain.inference.tokenizing import check_languages, tokenizer_for
from pipetrain.loading.models import locate, member_names, open_model
from pipetrain.models.adapting import merged
from pipetrain.models.ensemble import ensemble_balance, ensemble_blocks, ensemble_weights
from pipetrain.models.task import Task
from pipetrain.models.tuning import without_tuning
from pipetrain.planning.plan import check_split, make_plan
from pipetrain.planning.search import decoding_balance
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.team import Team, leader_first
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config, DataConfig, ModelConfig

log = logging.getLogger(__name__)


def place_for_inference(config: Config) -> Placement:
    """Tasks of torchrun or srun each work alone, unless the native backend is asked for."""
    return place_stages(config, alone=config.pipeline.backend != "native", cpu_lanes=1)


@dataclass(frozen=True)
class Member:
    """One of the models that MODEL names."""

    name: str
    path: str
    checkpoint: Checkpoint

    def model(self, factory: str | None) -> ModelConfig:
        """As it decodes: with its adapters merged, and with no code but what the user names."""
        stored = self.checkpoint.config.model
        return replace(without_tuning(stored), factory=stored.factory and factory)

    def check_direction(self, tokenizer: Tokenizer, other: str) -> None:
        """`tokenizer` is that of the model `other`, which this one is used with."""
        advice = "Name models of one direction."
        check_same_direction(self.checkpoint, self.name, tokenizer, other, advice)


@dataclass(frozen=True)
class Session:
    config: Config
    """With the first member's model, and its way of decoding unless the user says otherwise."""
    members: Sequence[Member]
    team: Team
    placement: Placement
    factory: str | None = None
    use_ema: bool | None = None
    """None leaves it to each member."""
    given: Collection[str] = ()
    """The keys that the user has set."""
    as_trained: bool = True
    """False for the defaults of fairseq-generate."""

    @property
    def extends_limit(self) -> bool:
        """Whether a translation that reaches the length limit is tried with a longer one."""
        return may_extend_limit(self.config.generation, self.given)

    @property
    def checkpoint(self) -> Checkpoint:
        return self._keeper.checkpoint

    @property
    def path(self) -> str:
        return ":".join(member.path for member in self.members)

    @property
    def _keeper(self) -> Member:
        """The member whose tokenizer is used. One from fairseq has none."""
        return next((m for m in self.members if m.checkpoint.tokenizer), self.members[0])

    def task(self) -> Task:
        """For plain text."""
        keeper = self._keeper
        find = partial(tokenizer_for, keeper.checkpoint, self.config.data, keeper.name)
        return self.task_with(self.team.decide(find))

    def task_with(self, tokenizer: Tokenizer) -> Task:
        """Every member must read and write the ids of `tokenizer`."""
        source, target, keeper = tokenizer.source_lang, tokenizer.target_lang, self._keeper
        data = replace(self.config.data, source_lang=source, target_lang=target)
        for member in self.members:
            if member is not keeper:
                member.check_direction(tokenizer, keeper.name)
            if not member.checkpoint.tokenizer:
                check_dictionaries(member.checkpoint, tokenizer, member.name)
            elif member is not keeper:
                own = tokenizer_for(member.checkpoint, data, member.name)
                if not _are_interchangeable(own, tokenizer):
                    raise UserError(
                        f"{member.name} and {keeper.name} differ in their vocabulary or source "
                        "prefix, and an ensemble needs one. Train them on the same prepared data."
                    )
        generation = self.config.generation
        if self.as_trained and not (generation.remove_bpe or "generation.remove_bpe" in self.given):
            generation.remove_bpe = tokenizer.subword_mark
        return Task(self.config, tokenizer)

    def corpus(self, splits: Sequence[str]) -> Corpus:
        """Of DATA, which is the run's own unless another is named."""
        data, model, own = self.config.data, self.config.model, self.checkpoint.tokenizer
        if not data.path and (corpora := data.corpora or self.checkpoint.config.data.corpora):
            raise UserError(
                f"the run mixed {', '.join(corpus['path'] for corpus in corpora)}. Give one of "
                "them as DATA, and its languages with -s and -t."
            )
        if not data.path and own:
            data.path = self.training_data()
            log.info(f"DATA is {data.path}, as in training")
        if own:
            check_languages(own, data, self._keeper.name)
        trained, trained_path = self.checkpoint.config, self.training_data()
        corpus = leader_first(
            self.team, lambda: open_as_trained(data, splits, own, trained, trained_path)
        )
        limits = model.max_source_positions, model.max_target_positions
        report(corpus, "", *limits, data.truncate_source)
        return corpus

    def training_data(self, member: Member | None = None) -> str | None:
        """The run's DATA, from any working folder. It may have moved along with the run."""
        member = member or self._keeper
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
        tasks, weights = [], list[TensorSource]()
        for member in self.members:
            own = Task(replace(task.config, model=member.model(self.factory)), task.tokenizer)
            trained = replace(own.family, config=member.checkpoint.config.model)
            tasks.append(own)
            weights.append(
                merged(member.checkpoint.weights_to_use(member.name, self.use_ema), trained)
            )
        with closing(load_backend(self.placement.backend).start(self._job(tasks), self.team)) as on:
            on.load(ensemble_weights(weights) if weights[1:] else weights[0])
            yield on

    def _job(self, tasks: Sequence[Task]) -> Job:
        """A balance counts the blocks of the first member."""
        blocks, places = tasks[0].blocks(), self.placement.places
        balance = self.config.pipeline.balance
        if not isinstance(balance, list):
            balance = decoding_balance(blocks, places, self.config.generation.beam)
        if len(tasks) == 1:
            return tasks[0].job(make_plan(blocks, balance, places), will_load=True)
        check_split(blocks, balance, len(places))
        members = [task.blocks for task in tasks]
        plan = make_plan(ensemble_blocks(members), ensemble_balance(members, balance), places)
        # If any runs a user's code, all of them get the care that it needs.
        job = min(tasks, key=lambda task: task.family.is_builtin).job(plan, will_load=True)
        return replace(job, make_blocks=partial(ensemble_blocks, members))


@contextmanager
def open_sessions(
    names: Sequence[str],
    config: Config,
    given: Collection[str],
    placement: Placement,
    as_trained: bool = True,
) -> Iterator[list[Session]]:
    """One for each MODEL, in one team. `settings.with_stored` explains the other arguments."""
    with load_backend(placement.backend).join(config.pipeline.timeout) as team:
        models = [team.decide(partial(_open_members, name, config.data)) for name in names]
        everyone, factory = [member for own in models for member in own], config.model.factory
        for member in [m for m in everyone if m.checkpoint.config.model.factory] or everyone:
            stored = member.checkpoint.config.model
            check_factory(stored, config.model, member.name, "Leave --model-factory out.")
        sessions, use_ema = [], asked_for_ema(config, given)
        for members in models:
            configs = [replace(m.checkpoint.config, model=m.model(factory)) for m in members]
            found = with_stored(config, given, configs, as_trained)
            data, stored_data = found.data, configs[0].data
            has_tokenizer = any(member.checkpoint.tokenizer for member in members)
            if not (has_tokenizer or data.source_lang or data.target_lang):
                data.source_lang = stored_data.source_lang
                data.target_lang = stored_data.target_lang
            sessions.append(
                Session(found, members, team, placement, factory, use_ema, given, as_trained)
            )
        yield sessions


@contextmanager
def open_session(
    name: str, config: Config, given: Collection[str], placement: Placement
) -> Iterator[Session]:
    with open_sessions([name], config, given, placement) as (session,):
        yield session


def _open_members(name: str, data: DataConfig) -> list[Member]:
    paths = [(own, locate(own)) for own in member_names(name)]
    return [Member(own, path, open_model(path, data=data)) for own, path in paths]


def _are_interchangeable(one: Tokenizer, other: Tokenizer) -> bool:
    return (
        one.same_tokens(other)
        and one.source_prefix == other.source_prefix
        and one.vocabulary == other.vocabulary
    )
