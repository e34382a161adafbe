"""Joining translation to the engine: a config and a tokenizer give blocks, chunks and a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from pipetrain.data.augmenting.case import is_in_capitals
from pipetrain.data.tokenizers.interface import SideVocabulary, Tokenizer, Vocabulary
from pipetrain.models.ensemble import ensemble_balance, ensemble_blocks
from pipetrain.models.families import family_of
from pipetrain.models.family import Family
from pipetrain.models.pairs import Pairs
from pipetrain.models.quantizing import check_forms_and_nf4
from pipetrain.models.tuning import TrainedRows, tuned_blocks
from pipetrain.objectives import make_objective
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.operators.checking import check_forms
from pipetrain.optimizers import make_optimizer
from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import Plan, check_split, make_plan
from pipetrain.runtime.job import Job, compute_dtype
from pipetrain.runtime.optimizer import RowRules
from pipetrain.schema import Config

TRACED_UPDATES = 8


@dataclass(frozen=True)
class Task:
    """Joins a config and a tokenizer, and makes the family, objective and job that they imply."""

    config: Config
    tokenizer: Tokenizer
    trained_rows: TrainedRows = field(default_factory=dict)
    """The rows of new tokens in tables that are frozen."""
    untrimmed: Tokenizer | None = None
    """The tokenizer from which a new run's --trim-vocabulary made `tokenizer`."""

    @cached_property
    def family(self) -> Family:
        config = self.config
        return family_of(config.model)(config.model, self.tokenizer.vocabulary, config.common.seed)

    @cached_property
    def objective(self) -> Objective:
        config, capitals = self.config, []
        if (
            config.data.augment_case
            and config.optimization.label_smoothing
            and self.tokenizer.dictionaries
        ):
            tokens = self.tokenizer.token_lists()[1]
            capitals = [row for row, token in enumerate(tokens) if token and is_in_capitals(token)]
        return make_objective(config, tuple(capitals))

    @property
    def blocks(self) -> Callable[[], list[Block]]:
        """Return a picklable function that lists the blocks, with --freeze and LoRA applied."""
        in_bf16 = self.config.common.frozen_bf16
        return partial(tuned_blocks, self.family, self.objective, in_bf16, self.trained_rows)

    def make_chunks(
        self, sources: Rows, targets: Rows, chunks: int, training: bool = True
    ) -> list[Pairs]:
        """Split a batch into the family's chunks. Only training has the objective's views."""
        objective = self.objective if training else None
        return self.family.make_chunks(sources, targets, chunks, objective)

    def job(
        self, plan: Plan, will_load: bool, row_rules: Mapping[str, RowRules] | None = None
    ) -> Job:
        """Describe the engine to start. With `will_load`, it may skip initialising the weights."""
        common, pipeline = self.config.common, self.config.pipeline
        uses_nf4 = self.config.model.quantize == "nf4"
        use_ema = self.config.generation.use_ema
        # Lanes time their work in every update, so a trace only keeps what they have measured.
        is_traced = common.profile or len(plan.places) * pipeline.data_parallel > 1
        return Job(
            self.blocks,
            plan,
            make_optimizer(self.config.optimization, use_ema, bool(row_rules)),
            seed=common.seed,
            row_rules=row_rules or {},
            starts_empty=will_load and self.family.can_start_empty,
            thread_safe=self.family.is_thread_safe,
            uses_average=use_ema,
            schedule=pipeline.schedule,
            recompute=pipeline.checkpoint,
            dtype=compute_dtype(common),
            tf32=common.tf32,
            check_device=check_forms_and_nf4 if uses_nf4 else check_forms,
            replicas=pipeline.data_parallel,
            timeout=pipeline.timeout,
            traced_updates=TRACED_UPDATES if is_traced else 0,
        )


def ensemble_job(tasks: Sequence[Task], balance: Sequence[int], places: Sequence[Place]) -> Job:
    """Return one job that decodes with all the models. `balance` counts the first one's blocks."""
    check_split(tasks[0].blocks(), balance, len(places))
    members = [task.blocks for task in tasks]
    plan = make_plan(ensemble_blocks(members), ensemble_balance(members, balance), places)
    return replace(
        tasks[0].job(plan, will_load=True),
        make_blocks=partial(ensemble_blocks, members),
        starts_empty=all(task.family.can_start_empty for task in tasks),
        thread_safe=all(task.family.is_thread_safe for task in tasks),
    )


def check_balance(config: Config, stages: int) -> None:
    """Refuse a wrong --pipeline-balance before any data is read, if the family has an outline."""
    family, balance = family_of(config.model), config.pipeline.balance
    if family.has_outline and isinstance(balance, list):
        side = SideVocabulary(0, (), ())
        unsized = family(config.model, Vocabulary(side, side, 0, 0, 0, 0))
        check_split(unsized.blocks(make_objective(config)), balance, stages)
