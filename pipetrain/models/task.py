"""Where translation meets the engine: a config and a tokenizer give blocks, chunks and a job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from pipetrain.data.tokenizers.interface import Side, Tokenizer, Vocabulary
from pipetrain.models.families import family_of
from pipetrain.models.family import Family
from pipetrain.models.pairs import Pairs, even_runs
from pipetrain.models.tuning import TrainedRows, tuned_blocks
from pipetrain.objectives import make_objective
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.optimizers import make_optimizer
from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan, check_split
from pipetrain.runtime.job import Job, compute_dtype
from pipetrain.schema import Config

TRACED_UPDATES = 8


@dataclass(frozen=True)
class Task:
    config: Config
    tokenizer: Tokenizer
    trained_rows: TrainedRows = field(default_factory=dict)
    """The rows of new tokens in tables that are frozen."""

    @cached_property
    def family(self) -> Family:
        config = self.config
        return family_of(config.model)(config.model, self.tokenizer.vocabulary, config.common.seed)

    @cached_property
    def objective(self) -> Objective:
        return make_objective(self.config)

    @property
    def blocks(self) -> Callable[[], list[Block]]:
        """A function that can be pickled."""
        in_bf16 = self.config.common.frozen_bf16
        return partial(tuned_blocks, self.family, self.objective, in_bf16, self.trained_rows)

    def cut(self, sources: Rows, targets: Rows, chunks: int, training: bool = True) -> list[Pairs]:
        """A batch as the data of its chunks."""
        objective, start = self.objective, self.family.vocabulary.start
        return [
            Pairs(*objective.expand(sources[run], targets[run]), start, objective.views)
            if training
            else Pairs(sources[run], targets[run], start)
            for run in even_runs(sources, targets, chunks)
        ]

    def job(self, plan: Plan, will_load: bool) -> Job:
        common, pipeline = self.config.common, self.config.pipeline
        return Job(
            self.blocks,
            plan,
            make_optimizer(self.config.optimization, self.config.generation.use_ema),
            seed=common.seed,
            starts_empty=will_load and self.family.is_builtin,
            thread_safe=self.family.is_builtin,
            uses_average=self.config.generation.use_ema,
            schedule=pipeline.schedule,
            recompute=pipeline.checkpoint,
            dtype=compute_dtype(common),
            tf32=common.tf32,
            replicas=pipeline.data_parallel,
            timeout=pipeline.timeout,
            traced_updates=TRACED_UPDATES if common.profile else 0,
        )


def check_balance(config: Config, stages: int) -> None:
    """Before any data is read, where the blocks do not depend on it."""
    family, balance = family_of(config.model), config.pipeline.balance
    if family.is_builtin and isinstance(balance, list):
        side = Side(0, (), ())
        unsized = family(config.model, Vocabulary(side, side, 0, 0, 0, 0))
        check_split(unsized.blocks(make_objective(config)), balance, stages)
