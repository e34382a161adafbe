"""Setting a run up as far as its forecast, with nothing trained and no folder written."""

from collections.abc import Sequence
from dataclasses import replace

from pipetrain.data.corpus import open_corpus
from pipetrain.planning.placement import Place
from pipetrain.runtime.cores import usable_cores
from pipetrain.schema import Config
from pipetrain.training.autosplit import Forecast, forecast
from pipetrain.training.loader import Loader
from pipetrain.training.places import count_gpus, place_stages
from pipetrain.training.task import Task


def plan_run(config: Config) -> tuple[Forecast, str]:
    """The forecast, and a sentence on the machine that it is for."""
    pipeline, data = config.pipeline, config.data
    lenient = replace(config, pipeline=replace(pipeline, share_devices=True))
    places = place_stages(lenient).places
    if not pipeline.share_devices:
        places = [replace(place, gpu=None) for place in places]  # As if every GPU were here.
    corpus = open_corpus(data, [data.train_subset], None)
    loader = Loader(corpus.splits[data.train_subset], config, training=True)
    blocks = Task(config, corpus.codec).make_blocks()
    balance = pipeline.balance if isinstance(pipeline.balance, list) else None
    if balance is None and len(places) == 1:
        balance = [len(blocks)]
    found = forecast(config, blocks, places, balance, loader.sample())
    return found, _assumption(config, found.prediction.plan.places)


def _assumption(config: Config, places: Sequence[Place]) -> str:
    replicas = config.pipeline.data_parallel
    gpus = len({place.device for place in places if place.kind == "cuda"}) * replicas
    cores = sum(place.kind == "cpu" for place in places) * replicas
    for name, needed, here in [("GPU", gpus, count_gpus(config)), ("core", cores, usable_cores())]:
        if needed > here:
            return f"A prediction for {needed} {name}s like this machine's; it has only {here}."
    return "A prediction, from a profile of each kind of block on this machine."
