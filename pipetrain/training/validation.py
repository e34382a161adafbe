"""Loss and translations of a split, from the model as it stands on its lanes."""

import time
from collections.abc import Callable

from pipetrain.data.split import Split
from pipetrain.decoding.scores import Translations
from pipetrain.decoding.translator import Translator
from pipetrain.runtime.engine import Chunk, Engine
from pipetrain.training.loader import Loader
from pipetrain.training.progress import Meter
from pipetrain.training.reporting import progress_bar
from pipetrain.training.task import Task
from pipetrain.training.updater import count


def measure_loss(
    engine: Engine, loader: Loader, chunks: int, replicas: int, check: Callable[[], object] = int
) -> Meter:
    """`check` is called between batches, and may raise."""
    meter, started = Meter(), time.perf_counter()
    for group in loader.epoch(1, 0, replicas, chunks):
        check()
        results = engine.evaluate([[Chunk(pairs) for pairs in batch] for batch in group])
        meter.add(count(group))
        meter.add(Meter(steps=len(group), loss=results["loss"], nll_loss=results["nll_loss"]))
    meter.seconds = time.perf_counter() - started
    return meter


def translate_split(
    task: Task, translator: Translator, split: Split, check: Callable[[], object] = int
) -> Translations:
    with progress_bar(task.config.common, f"translating {split.name}", len(split)) as bar:
        sources = [split.source[line] for line in range(len(split))]
        outputs = translator.translate(sources, lambda done: (check(), bar.update(done)))
    return Translations.of(outputs, split, task.codec, task.config.generation)
