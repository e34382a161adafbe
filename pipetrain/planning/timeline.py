"""A predicted update as rows of characters, with time running right."""

from itertools import groupby

from pipetrain.planning.schedule import Kind
from pipetrain.planning.simulation import Prediction, Span

_MARKS = {Kind.FORWARD: "F-", Kind.RECOMPUTE: "R~", Kind.BACKWARD: "B=", Kind.WEIGHTS: "W+"}


def duration(prediction: Prediction) -> float:
    """Of what a timeline shows: one round of the schedule, and the optimiser."""
    return max(span.end for span in prediction.spans) + prediction.closing


def legend(prediction: Prediction) -> str:
    shown = {span.action.kind for span in prediction.spans}
    passes = [f"{mark[0]} {kind}" for kind, mark in _MARKS.items() if kind in shown]
    return "   ".join([*passes, "U optimiser", ". idle", "(numbers are chunks)"])


def lane_spans(prediction: Prediction, lane: int) -> list[Span]:
    return [span for span in prediction.spans if prediction.plan.lane_of[span.action.stage] == lane]


def optimiser_span(prediction: Prediction, lane: int) -> tuple[float, float]:
    start = duration(prediction) - max(prediction.updates)
    return start, start + prediction.updates[lane]


def timeline(prediction: Prediction, width: int) -> list[str]:
    """A row for each lane. A column shows what the lane does in the middle of its time."""
    scale = width / duration(prediction)
    rows = []
    for lane in range(len(prediction.plan.places)):
        cells = [("", ".")] * width
        pieces = [
            (f"{_MARKS[kind][0]}{chunk}", _MARKS[kind][1], start, end)
            for (kind, _, chunk), start, end in lane_spans(prediction, lane)
        ]
        for label, fill, start, end in [*pieces, ("U", "U", *optimiser_span(prediction, lane))]:
            for column in range(round(start * scale), min(width, round(end * scale))):
                cells[column] = label, fill
        rows.append("".join(_draw(*piece, len(list(run))) for piece, run in groupby(cells)))
    return rows


def _draw(label: str, fill: str, width: int) -> str:
    return (label if len(label) <= width else label[0]).ljust(width, fill)
