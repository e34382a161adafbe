"""Setting a trained model up for `evaluate` and `translate`."""

import copy
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import UserError
from pipetrain.planning.placement import default_places, fit_places, parse_place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.engine import Engine
from pipetrain.schema import Config
from pipetrain.training.checkpoint import Checkpoint
from pipetrain.training.models import factory_needed
from pipetrain.training.places import count_gpus
from pipetrain.training.task import Task


def inference_config(
    config: Config, given: Collection[str], checkpoint: Checkpoint, name: str
) -> Config:
    """The checkpoint's model, and its way of decoding wherever the user has not said otherwise."""
    stored, merged = checkpoint.config, copy.deepcopy(config)
    if stored.model.factory and not config.model.factory:
        raise factory_needed(stored.model, name)
    if config.model.factory and not stored.model.factory:
        raise UserError(f"{name} is pipetrain's own transformer. Leave --model-factory out.")
    merged.model = replace(stored.model, factory=config.model.factory)
    merged.optimization.label_smoothing = stored.optimization.label_smoothing
    merged.pipeline.data_parallel = 1
    for key, value in vars(stored.generation).items():
        if f"generation.{key}" not in given:
            setattr(merged.generation, key, value)
    if not checkpoint.codec and not (config.data.source_lang or config.data.target_lang):
        merged.data.source_lang = stored.data.source_lang
        merged.data.target_lang = stored.data.target_lang
    return merged


@contextmanager
def loaded(task: Task, checkpoint: Checkpoint) -> Iterator[Engine]:
    """The weights on the devices that the flags name, in one process."""
    pipeline, blocks, gpus = task.config.pipeline, task.make_blocks(), count_gpus(task.config)
    balance = pipeline.balance if isinstance(pipeline.balance, list) else None
    places = [replace(parse_place(text), worker=None) for text in pipeline.devices or []]
    if not places:
        stages = len(balance) if balance else max(gpus, 1) if pipeline.balance else 1
        places = default_places(stages, max(gpus, 1), "cuda" if gpus else "cpu")
    places = fit_places(places, gpus=gpus, cpu=task.config.common.cpu, share=pipeline.share_devices)
    # Decoding visits one device at a time, so all that a split can do is spread the weights.
    balance = balance or [len(part) for part in np.array_split(range(len(blocks)), len(places))]
    with closing(StreamsEngine(task.job(make_plan(blocks, balance, places)))) as engine:
        engine.load(checkpoint.weights)
        yield engine
