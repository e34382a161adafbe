"""Loss and translations of a split, from the model as it stands on its lanes."""

import time
from collections.abc import Callable

from pipetrain.checkpoints.progress import Meter
from pipetrain.data.corpora.split import Split
from pipetrain.evaluation.scores import Translations
from pipetrain.evaluation.splits import translate_for_scoring
from pipetrain.inference.generator import OnProgress, SequenceGenerator
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Chunk
from pipetrain.schema.training_text import TextFacts


def measure_loss(
    engine: Engine, loader: Loader, chunks: int, check: Callable[[], object] = lambda: None
) -> Meter:
    """Return the summed losses of a split. `check` is called between batches, and may raise."""
    meter, started = Meter(), time.perf_counter()
    names = [*Objective.metrics, *loader.pair_metrics]
    for group in loader.epoch(1, 0, engine.job.replicas, chunks):
        check()
        results = engine.evaluate([[Chunk(pairs) for pairs in batch] for batch in group])
        meter.add(loader.count(group))
        meter.add(Meter(steps=len(group), sums={name: results[name] for name in names}))
    meter.seconds = time.perf_counter() - started
    return meter


def translate_split(
    task: Task, generator: SequenceGenerator, split: Split, on_progress: OnProgress
) -> Translations:
    """Translate a validation set. `on_progress` is called between batches, and may raise.

    The sources are read as ids, not as text, if the run validates as fairseq or has no `TextFacts`.
    """
    generation = task.config.generation
    facts = TextFacts.parse(generation.training_text)
    as_ids = (not facts or facts.validates_as_fairseq) and generation.split_sentences is not True
    return translate_for_scoring(task, generator, split, on_progress, as_ids=as_ids)[0]
