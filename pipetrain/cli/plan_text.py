"""A forecast as `pipetrain plan` prints it."""

import math
import re
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from pipetrain.cli.plan_totals import (
    GPU_MEMORY_LEFT_OUT,
    describe_disk,
    describe_memory,
    describe_time,
    disk_as_json,
    join_words,
    memory_as_json,
    time_as_json,
)
from pipetrain.inference.forecast import DecodingForecast
from pipetrain.planning.blocks import describe_blocks
from pipetrain.planning.choice import format_split_flags
from pipetrain.planning.costs import format_bytes
from pipetrain.planning.simulation import Prediction
from pipetrain.planning.timeline import duration, legend, timeline
from pipetrain.profiling.forecast import Forecast
from pipetrain.system.text_table import format_table
from pipetrain.training.dry_run import RunForecast

_LABEL_WIDTH = 8
_NO_BREAK = "\N{NO-BREAK SPACE}"
# A line break would tear a number from its unit, or a flag from its value.
_TIGHT_SPACE = re.compile(r"(?<=\d) (?=(?:[KMG]iB|B|ms|s|min|h|days)\b)|(--[a-z-]+) (?=\d)")


def as_json(forecast: RunForecast) -> dict[str, Any]:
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
        "memory": memory_as_json(forecast),
        "time": time_as_json(forecast),
        "disk": disk_as_json(forecast),
    }


def as_text(forecast: RunForecast, width: int) -> str:
    """Return the tables, timeline and summary that `plan` prints, for `width` columns."""
    prediction, plan = forecast.prediction, forecast.prediction.plan
    totals = {
        "Speed": _describe_speed(forecast),
        "Time": describe_time(forecast),
        "Memory": describe_memory(forecast),
        "Disk": describe_disk(forecast),
    }
    flags = format_split_flags(plan.balance, plan.devices, forecast.chunks)
    parts = [
        _fill(forecast.assumption, width),
        _stage_table(prediction, width),
        _lane_table(prediction, forecast.config.optimization.optimizer),
        _traffic_table(prediction, width),
        _timeline_chart(prediction, width),
        "\n".join(_fill(text, width, label.ljust(_LABEL_WIDTH)) for label, text in totals.items()),
        "\n".join(advice(forecast, width)),
        f"To train with this split, add:\n{_fill_flags(flags, width)}",
    ]
    return "\n\n".join(filter(None, parts))


def decoding_as_json(forecast: DecodingForecast) -> dict[str, Any]:
    """Return the object that `plan --path MODEL --json` prints."""
    plan = forecast.job.plan
    lanes = [
        {"device": str(place), "weight_bytes": weights, "cache_bytes": caches, "peak_bytes": peak}
        for place, weights, caches, peak in forecast.lanes
    ]
    memory = {"left_out": GPU_MEMORY_LEFT_OUT}
    return {
        "devices": plan.devices,
        "sentences": forecast.sentences,
        "lanes": lanes,
        "memory": memory,
    }


def decoding_as_text(forecast: DecodingForecast, width: int) -> str:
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
    summary += f" The peak counts tensors only. It leaves out {join_words(GPU_MEMORY_LEFT_OUT)}."
    table = format_table(titles, "<>>>>", rows)
    return "\n\n".join([_fill(assumption, width), table, _fill(summary, width)])


def advice(forecast: Forecast, width: int) -> list[str]:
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
        sentence = f"{what} would be faster, at {alternative.wps:,.0f} wps:"
        lines += [_fill(sentence, width), _fill_flags(flags, width)]
    return lines


def _describe_speed(forecast: Forecast) -> str:
    prediction = forecast.prediction
    decimals = 2 if forecast.wps < 1 else 0  # A large model on a CPU.
    text = (
        f"{forecast.wps:,.{decimals}f} wps (target tokens a second): an update of "
        f"{forecast.tokens:,.0f} target tokens takes {_format_time(prediction.seconds)}."
    )
    if len(prediction.plan.places) > 1:
        text += f" The lanes wait for each other {prediction.bubble:.0%} of the time (the bubble)."
    return text


def _stage_table(prediction: Prediction, width: int) -> str:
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
    return _fit_table(("stage", "lane", "forward", "backward", "blocks"), "><>><", rows, 4, width)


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


def _traffic_table(prediction: Prediction, width: int) -> str:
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
    return _fit_table(titles, "<<<>", rows, 2, width) if rows else ""


def _timeline_chart(prediction: Prediction, width: int) -> str:
    """Return the timeline with the lanes' names, a time axis and a legend."""
    names = [str(place) for place in prediction.plan.places]
    margin = max(map(len, names)) + 2
    width = max(40, width - margin)
    rows = zip(names, timeline(prediction, width), strict=True)
    which = f"the last of {prediction.rounds} batches, " if prediction.rounds > 1 else ""
    axis = "0" + (which + _format_time(duration(prediction))).rjust(width - 1)
    lines = [*rows, ("", axis), *(("", line) for line in _pack(legend(prediction), "   ", width))]
    return "\n".join(name.ljust(margin) + line for name, line in lines)


def _fit_table(
    titles: Sequence[str],
    alignments: str,
    rows: Sequence[Sequence[object]],
    column: int,
    width: int,
) -> str:
    """Format a table, and wrap the cells of one column so that it fits in `width`."""
    widths = [max(len(str(cell)) for cell in cells) for cells in zip(titles, *rows, strict=True)]
    room = max(20, width - sum(widths) + widths[column] - 2 * (len(titles) - 1))
    lines: list[Sequence[object]] = []
    for row in rows:
        cells = [[str(cell)] for cell in row]
        cells[column] = textwrap.wrap(cells[column][0], room)
        lines += zip_longest(*cells, fillvalue="")
    return format_table(titles, alignments, lines)


def _fill(text: str, width: int, label: str = "") -> str:
    """Wrap a paragraph beside its label."""
    text = _TIGHT_SPACE.sub(rf"\1{_NO_BREAK}", text)
    indent = " " * len(label)
    filled = textwrap.fill(
        text, width, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )
    return filled.replace(_NO_BREAK, " ")


def _fill_flags(flags: str, width: int) -> str:
    """Indent flags, and wrap them so that they can still be pasted into a shell."""
    return " \\\n".join(f"  {line}" for line in _pack(re.split(" (?=--)", flags), " ", width - 4))


def _pack(items: Sequence[str], separator: str, width: int) -> list[str]:
    """Join the items into lines of at most `width`, without breaking any."""
    lines = [items[0]]
    for item in items[1:]:
        if len(lines[-1] + separator + item) <= width:
            lines[-1] += separator + item
        else:
            lines.append(item)
    return lines


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
