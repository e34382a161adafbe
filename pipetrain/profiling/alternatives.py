"""What the same devices would do without a pipeline."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pipetrain.planning.plan import make_plan
from pipetrain.planning.simulation import Prediction
from pipetrain.profiling.forecast import Cutter, Forecast, forecast

_MARGIN = 1.1  # Less is within a profile's noise.


def find_faster_alternatives(pipelined: Forecast, sample: Sequence[Cutter]) -> list[Forecast]:
    """Forecast one device, and a replica on each. Return those that fit and win, best first."""
    work, places = pipelined.prediction.work, pipelined.prediction.plan.places
    lanes, pipeline = len(places), pipelined.config.pipeline
    whole = Prediction(work, make_plan(work.blocks, [len(work.blocks)], places[:1]))
    if lanes == 1 or pipelined.goal.score(whole)[0]:  # Larger chunks would not fit either.
        return []
    # The pipeline's first lane holds as many tokens at once, so a block can be profiled on them.
    chunks = math.ceil(pipelined.chunks / lanes)
    alone = replace(pipeline, balance=None, chunks=chunks, backend="auto", schedule="1f1b")
    first = [replace(places[0], worker=None)]
    alternatives = []
    for replicas in pipeline.data_parallel, pipeline.data_parallel * lanes:
        config = replace(pipelined.config, pipeline=replace(alone, data_parallel=replicas))
        alternative = forecast(config, work.blocks, first, sample)
        if (
            not alternative.goal.score(alternative.prediction)[0]
            and alternative.wps > _MARGIN * pipelined.wps
        ):
            alternatives.append(alternative)
    return sorted(alternatives, key=lambda alternative: -alternative.wps)
