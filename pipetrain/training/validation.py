"""Loss and translations of a split, from the model as it stands on its lanes."""

import time
from collections.abc import Callable

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.corpora.split import Split
from pipetrain.inference.scores import Translations, prepare_to_score
from pipetrain.inference.translator import Translator
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Chunk
from pipetrain.task import Task
from pipetrain.training.loader import Loader
from pipetrain.training.reporting.reporter import progress_bar


def measure_loss(
    engine: Engine, loader: Loader, chunks: int, check: Callable[[], object] = lambda: None
) -> Meter:
    """`check` is called between batches, and may raise."""
    meter, started = Meter(), time.perf_counter()
    for group in loader.epoch(1, 0, engine.job.replicas, chunks):
        check()
        results = engine.evaluate([[Chunk(pairs) for pairs in batch] for batch in group])
        meter.add(loader.count(group))
        meter.add(Meter(steps=len(group), sums={name: results[name] for name in Objective.metrics}))
    meter.seconds = time.perf_counter() - started
    return meter


def translate_split(
    task: Task, translator: Translator, split: Split, check: Callable[[], object] = lambda: None
) -> Translations:
    prepare_to_score(split, task.tokenizer, task.config.generation)
    with progress_bar(task.config.common, f"translating {split.name}", len(split)) as bar:
        sources = [split.source[line] for line in range(len(split))]
        outputs = translator.translate(sources, lambda done: (check(), bar.update(done)))
    return Translations.of(outputs, split, task.tokenizer, task.config.generation)
