"""One update of a run's trace.json, drawn with a row for each lane."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.figure import Figure

from pipetrain.planning.timeline import PASS_COLOURS
from pipetrain.run_report.svg import inline_svg

log = logging.getLogger(__name__)

_COLOURS = PASS_COLOURS | {"other": "#d0d7de"}
_FIRST_SPAN = "clear gradients"  # Each lane begins each update with it.
_DIGITS_ACROSS = 110  # This many digits fit side by side in the picture's width.
_MOST_SHAPES = 1000  # More bars than this take less room as pixels.


class Span(NamedTuple):
    """One piece of a lane's work, in milliseconds."""

    kind: str
    chunk: str
    start: float
    end: float


Update = dict[str, list[Span]]
"""The spans of one update, by the names of the lanes."""


@dataclass(frozen=True)
class Timeline:
    """The picture of one update, and the colours that it uses."""

    milliseconds: float
    colours: dict[str, str]
    svg: Markup


def draw_timeline(path: Path) -> Timeline | None:
    """Draw the traced update of median length. A damaged trace gives None and a warning."""
    try:
        updates = _read_updates(path)
        # The last update's optimiser step came after the trace had ended.
        whole = sorted(updates[:-1] or updates, key=_duration)
        update = whole[(len(whole) - 1) // 2]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        log.warning(f"{path} is damaged or not a run's trace, so the report has no timeline of it")
        return None
    return _draw(update)


def _read_updates(path: Path) -> list[Update]:
    """Split a trace into the updates that all its lanes have."""
    events = json.loads(path.read_bytes())["traceEvents"]
    names = {e["tid"]: str(e["args"]["name"]) for e in events if e["name"] == "thread_name"}
    lanes: dict[str, list[list[Span]]] = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] != "X":
            continue
        updates = lanes[names[event["tid"]]]
        if event["cat"] == _FIRST_SPAN:
            updates.append([])
        if updates:
            kind = event["cat"] if event["cat"] in _COLOURS else "other"
            chunk = event["name"].partition(" chunk ")[2]
            start, end = event["ts"] / 1000, (event["ts"] + event["dur"]) / 1000
            updates[-1].append(Span(kind, chunk, start, end))
    return [dict(zip(lanes, spans, strict=True)) for spans in zip(*lanes.values(), strict=False)]


def _start(update: Update) -> float:
    return min(spans[0].start for spans in update.values())


def _duration(update: Update) -> float:
    return max(spans[-1].end for spans in update.values()) - _start(update)


def _draw(update: Update) -> Timeline:
    origin, total = _start(update), _duration(update) or 1e-3
    figure = Figure(figsize=(12, 0.6 + 0.4 * len(update)), layout="constrained")
    axes = figure.subplots()
    is_crowded = sum(map(len, update.values())) > _MOST_SHAPES
    for row, spans in enumerate(update.values()):
        extents = [(span.start - origin, span.end - span.start) for span in spans]
        axes.broken_barh(
            extents,
            (row - 0.42, 0.84),
            facecolors=[_COLOURS[span.kind] for span in spans],
            edgecolor="white",
            linewidth=0 if is_crowded else 0.5,
            rasterized=is_crowded,
            snap=False,  # Bars rounded to whole pixels would show stripes that are not there.
        )
        for span, (left, width) in zip(spans, extents, strict=True):
            if span.chunk and width > total * len(span.chunk) / _DIGITS_ACROSS:
                axes.text(left + width / 2, row, span.chunk, ha="center", va="center", fontsize=8)
    busy = [sum(span.end - span.start for span in spans) / total for spans in update.values()]
    labels = [f"{name}, {share:.0%} busy" for name, share in zip(update, busy, strict=True)]
    axes.set_yticks(range(len(update)), labels)
    axes.set(xlim=(0, total), ylim=(len(update) - 0.4, -0.5), xlabel="milliseconds")
    kinds = {span.kind for spans in update.values() for span in spans}
    colours = {kind: colour for kind, colour in _COLOURS.items() if kind in kinds}
    return Timeline(total, colours, inline_svg(figure))
