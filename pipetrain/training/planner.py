"""Setting a run up as far as its forecast, with nothing trained and no folder written."""

from dataclasses import replace

from pipetrain.data.corpus import open_corpus
from pipetrain.schema import Config
from pipetrain.training.autosplit import Forecast, forecast
from pipetrain.training.loader import Loader
from pipetrain.training.places import place_stages
from pipetrain.training.task import Task


def plan_run(config: Config) -> Forecast:
    pipeline, data = config.pipeline, config.data
    lenient = replace(config, pipeline=replace(pipeline, share_devices=True))
    places = place_stages(lenient).places
    if not pipeline.share_devices:
        places = [replace(place, gpu=None) for place in places]  # As if every GPU were here.
    corpus = open_corpus(data, [data.train_subset], None)
    loader = Loader(corpus.splits[data.train_subset], config, training=True)
    return forecast(config, Task(config, corpus.codec).make_blocks(), places, loader.sample())
