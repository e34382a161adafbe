"""Setting a trained model up on its lanes, for the commands that use one."""

import copy
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.backends.placing import Placement, place_stages
from pipetrain.checkpoints.fit import check_factory
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.inference.opening import locate, open_model
from pipetrain.models.adapting import merged
from pipetrain.models.tuning import without_tuning
from pipetrain.planning.plan import make_plan
from pipetrain.planning.search import decoding_balance
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.team import Team
from pipetrain.schema import Config
from pipetrain.schema.rules import check_tuning
from pipetrain.task import Task


def place_for_inference(config: Config) -> Placement:
    """Tasks of torchrun or srun each work alone, unless the native backend is asked for."""
    return place_stages(config, alone=config.pipeline.backend != "native", cpu_lanes=1)


@dataclass(frozen=True)
class Session:
    config: Config
    """With the checkpoint's model, and its way of decoding unless the user says otherwise."""
    checkpoint: Checkpoint
    team: Team
    placement: Placement
    path: str = ""
    """Of the checkpoint."""

    def training_data(self) -> str | None:
        """The run's DATA, from any working folder. It may have moved along with the run."""
        stored = self.checkpoint.config
        if not stored.data.path:
            return None
        folder, save_dir = Path(self.path).absolute().parent, Path(stored.checkpoint.save_dir).parts
        started_in = folder.parts[: len(folder.parts) - len(save_dir)]
        places = [self.checkpoint.progress.data_path, stored.data.path]
        if (*started_in, *save_dir) == folder.parts:
            places.insert(0, str(Path(*started_in, stored.data.path)))
        return next((place for place in places if place and Path(place).is_dir()), places[-1])

    @contextmanager
    def engine(self, task: Task) -> Iterator[Engine]:
        blocks, places, balance = task.blocks(), self.placement.places, self.config.pipeline.balance
        if not isinstance(balance, list):
            balance = decoding_balance(blocks, places, self.config.generation.beam)
        job = task.job(make_plan(blocks, balance, places), will_load=True)
        with closing(load_backend(self.placement.backend).start(job, self.team)) as engine:
            trained = replace(task.family, config=self.checkpoint.config.model)
            engine.load(merged(self.checkpoint.weights, trained))
            yield engine


@contextmanager
def open_session(
    name: str, config: Config, given: Collection[str], placement: Placement
) -> Iterator[Session]:
    with load_backend(placement.backend).join(config.pipeline.timeout) as team:
        path = team.decide(lambda: locate(name))
        checkpoint = team.decide(lambda: open_model(path))
        config = _with_stored(config, given, checkpoint, name)
        yield Session(config, checkpoint, team, placement, path)


def _with_stored(
    config: Config, given: Collection[str], checkpoint: Checkpoint, name: str
) -> Config:
    stored, found = checkpoint.config, copy.deepcopy(config)
    check_factory(stored.model, config.model, name, "Leave --model-factory out.")
    found.model = replace(without_tuning(stored.model), factory=config.model.factory)
    found.common.frozen_bf16, found.data.add_tokens = False, None
    found.optimization = stored.optimization
    if "data.truncate_source" not in given:
        found.data.truncate_source = stored.data.truncate_source
    for key, value in vars(stored.generation).items():
        if f"generation.{key}" not in given:
            setattr(found.generation, key, value)
    if not checkpoint.tokenizer and not (config.data.source_lang or config.data.target_lang):
        found.data.source_lang = stored.data.source_lang
        found.data.target_lang = stored.data.target_lang
    check_tuning(found)
    return found
