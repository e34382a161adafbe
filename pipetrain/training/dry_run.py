"""Setting a run up as far as its forecast, with nothing trained and no folder written."""

from dataclasses import replace

from pipetrain.backends.placing import place_stages
from pipetrain.data.opening import open_corpus
from pipetrain.profiling.forecast import Forecast, forecast
from pipetrain.schema import Config
from pipetrain.task import Task, check_balance
from pipetrain.training.loader import Loader


def plan_run(config: Config) -> Forecast:
    pipeline, data = config.pipeline, config.data
    lenient = replace(config, pipeline=replace(pipeline, share_devices=True))
    places = place_stages(lenient).places
    check_balance(config, len(places))
    if not pipeline.share_devices:
        places = [replace(place, gpu=None) for place in places]  # As if every GPU were here.
    corpus = open_corpus(data, [data.train_subset], None)
    task = Task(config, corpus.tokenizer)
    loader = Loader(corpus.splits[data.train_subset], task, training=True)
    return forecast(config, task.blocks(), places, loader.sample())
