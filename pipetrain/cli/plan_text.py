"""A forecast as `pipetrain plan` prints it."""

import math
from typing import Any

from pipetrain.inference.forecast import DecodingForecast
from pipetrain.planning.blocks import describe_blocks
from pipetrain.planning.choice import format_split_flags
from pipetrain.planning.costs import format_bytes
from pipetrain.planning.simulation import Prediction
from pipetrain.planning.timeline import duration, legend, timeline
from pipetrain.profiling.forecast import Forecast
from pipetrain.system.text_table import format_table


def as_json(forecast: Forecast) -> dict[str, Any]:
    """Return the object that `plan --json` prints."""
    prediction, plan = forecast.prediction, forecast.prediction.plan
    lanes = zip(plan.places, prediction.peak_bytes, prediction.busy, strict=True)
    return {
        "balance": plan.balance,
        "devices": plan.devices,
        "chunks": forecast.chunks,
        "predicted_wps": forecast.wps,
        "bubble": prediction.bubble,
        "lanes": [{"device": str(p), "peak_bytes": peak, "busy": busy} for p, peak, busy in lanes],
    }


def as_text(forecast: Forecast, optimizer: str, width: int) -> str:
    """Return the tables, timeline and summary that `plan` prints, for `width` columns."""
    prediction, plan = forecast.prediction, forecast.prediction.plan
    decimals = 2 if forecast.wps < 1 else 0  # A large model on a CPU.
    summary = (
        f"predicted {forecast.wps:,.{decimals}f} wps "
        f"(an update of {forecast.tokens:,.0f} target tokens "
        f"takes {_format_time(prediction.seconds)}), with a bubble of {prediction.bubble:.0%}"
    )
    summary = "\n".join([summary, *advice(forecast)])
    flags = format_split_flags(plan.balance, plan.devices, forecast.chunks)
    tables = (
        _stage_table(prediction),
        _lane_table(prediction, optimizer),
        _traffic_table(prediction),
    )
    parts = forecast.assumption, *tables, _timeline_chart(prediction, width), summary, flags
    return "\n\n".join(filter(None, parts))


def decoding_as_json(forecast: DecodingForecast) -> dict[str, Any]:
    """Return the object that `plan --path MODEL --json` prints."""
    plan = forecast.job.plan
    lanes = [
        {"device": str(place), "weight_bytes": weights, "cache_bytes": caches, "peak_bytes": peak}
        for place, weights, caches, peak in forecast.lanes
    ]
    return {"devices": plan.devices, "sentences": forecast.sentences, "lanes": lanes}


def decoding_as_text(forecast: DecodingForecast) -> str:
    """Return the table and summary that `plan --path MODEL` prints."""
    rows = [
        (place, *map(format_bytes, (weights, caches, peak - weights - caches, peak)))
        for place, weights, caches, peak in forecast.lanes
    ]
    titles = "lane", "weights", "caches", "logits and activations", "peak memory"
    assumption = (
        f"A prediction from the model's shapes alone, for a beam of {forecast.beam}, sources of "
        f"{forecast.source_length} tokens and translations of up to {forecast.target_length}."
    )
    summary = f"A batch has {forecast.sentences:,} sentence(s)"
    if math.isinf(forecast.cap):
        summary += ". A GPU with less memory gets fewer, as --pipeline-memory-cap GIB shows."
    else:
        summary += f", and fits in {format_bytes(forecast.cap)}."
    return "\n\n".join([assumption, format_table(titles, "<>>>>", rows), summary])


def advice(forecast: Forecast) -> list[str]:
    """Describe each faster use of the devices without a pipeline, with its flags."""
    lines = []
    for alternative in forecast.rivals:
        plan, replicas = alternative.prediction.plan, alternative.config.pipeline.data_parallel
        flags = format_split_flags(plan.balance, plan.devices, alternative.chunks)
        if replicas > 1:
            flags += f" --data-parallel {replicas}"
        times = replicas // forecast.config.pipeline.data_parallel
        what = "One device" if replicas == 1 else "One device for each replica"
        if times > 1:
            what = f"A replica on each device, with {times} times the batches in an update,"
        lines.append(f"{what} would be faster, at {alternative.wps:,.0f} wps:\n  {flags}")
    return lines


def _stage_table(prediction: Prediction) -> str:
    """Tabulate each stage's lane, times and blocks."""
    plan, blocks = prediction.plan, prediction.work.blocks
    rows = [
        (
            stage,
            plan.devices[stage],
            _format_time(cost.forward),
            _format_time(cost.backward + cost.weights),
            describe_blocks([blocks[index] for index in plan.stages[stage]]),
        )
        for stage, cost in enumerate(prediction.stages)
    ]
    return format_table(("stage", "lane", "forward", "backward", "blocks"), "><>><", rows)


def _lane_table(prediction: Prediction, optimizer: str) -> str:
    """Tabulate each lane's stages, busy share and memory."""
    rows = []
    for lane, place in enumerate(prediction.plan.places):
        stages = ",".join(map(str, prediction.plan.stages_on(lane)))
        weights, peak = prediction.weights[lane][0], prediction.peak_bytes[lane]
        sizes = map(format_bytes, (weights, peak - weights, peak))
        rows.append((place, stages, f"{prediction.busy[lane]:.0%}", *sizes))
    held = f"weights and {optimizer.capitalize()}"
    titles = "lane", "stages", "busy", held, "activations", "peak memory"
    return format_table(titles, "<<>>>>", rows)


def _traffic_table(prediction: Prediction) -> str:
    """Tabulate the bytes that each route and tie moves in an update."""
    plan, work, rows = prediction.plan, prediction.work, []
    for route, size in prediction.traffic.items():
        ends = plan.devices[route.source], plan.devices[route.target]
        crosses = prediction.crosses(route)
        rows.append(
            (
                route.name,
                f"{route.source} > {route.target}",
                " > ".join(ends) if crosses else f"within {ends[0]}",
                format_bytes(2 * size * work.chunks * work.batches if crosses else 0),
            )
        )
    for tie in plan.ties:
        if tie.name in prediction.tie_traffic:
            size = 2 * prediction.tie_traffic[tie.name] * (len(tie.lanes) - 1)
            lanes = " + ".join(str(plan.places[lane]) for lane in tie.lanes)
            rows.append((f"tied {tie.name}", "", lanes, format_bytes(size)))
    titles = "route", "stages", "lanes", "traffic per update"
    return format_table(titles, "<<<>", rows) if rows else ""


def _timeline_chart(prediction: Prediction, width: int) -> str:
    """Return the timeline with the lanes' names, a time axis and a legend."""
    names = [str(place) for place in prediction.plan.places]
    margin = max(map(len, names)) + 2
    width = max(40, width - margin)
    rows = zip(names, timeline(prediction, width), strict=True)
    which = f"the last of {prediction.rounds} batches, " if prediction.rounds > 1 else ""
    axis = "0" + (which + _format_time(duration(prediction))).rjust(width - 1)
    lines = [*rows, ("", axis), ("", legend(prediction))]
    return "\n".join(name.ljust(margin) + line for name, line in lines)


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
