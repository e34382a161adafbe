"""What the same devices would do without a pipeline."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pipetrain.planning.plan import make_plan
from pipetrain.planning.simulation import Prediction
from pipetrain.profiling.forecast import Cutter, Forecast, forecast

_MARGIN = 1.1  # Less is within a profile's noise.


def faster_unsplit(found: Forecast, sample: Sequence[Cutter]) -> list[Forecast]:
    """One device, and a replica on each device: those that fit and beat `found`, best first."""
    work, places = found.prediction.work, found.prediction.plan.places
    lanes, pipeline = len(places), found.config.pipeline
    whole = Prediction(work, make_plan(work.blocks, [len(work.blocks)], places[:1]))
    if lanes == 1 or found.goal.score(whole)[0]:  # Larger chunks would not fit either.
        return []
    # The pipeline's first lane holds as many tokens at once, so a block can be profiled on them.
    chunks = math.ceil(found.chunks / lanes)
    alone = replace(pipeline, balance=None, chunks=chunks, backend="auto", schedule="1f1b")
    first = [replace(places[0], worker=None)]
    rivals = []
    for replicas in pipeline.data_parallel, pipeline.data_parallel * lanes:
        config = replace(found.config, pipeline=replace(alone, data_parallel=replicas))
        rival = forecast(config, work.blocks, first, sample)
        if not rival.goal.score(rival.prediction)[0] and rival.wps > _MARGIN * found.wps:
            rivals.append(rival)
    return sorted(rivals, key=lambda rival: -rival.wps)
