"""A predicted update as rows of characters, with time running right."""

from itertools import groupby

from pipetrain.planning.schedule import PassKind
from pipetrain.planning.simulation import PredictedSpan, Prediction

_MARKS = {
    PassKind.FORWARD: "F-",
    PassKind.RECOMPUTE: "R~",
    PassKind.BACKWARD: "B=",
    PassKind.WEIGHTS: "W+",
}

PASS_COLOURS: dict[str, str] = {
    PassKind.FORWARD: "#8ec1e8",
    PassKind.RECOMPUTE: "#9fd6b5",
    PassKind.BACKWARD: "#f2b866",
    PassKind.WEIGHTS: "#d5b3e0",
    "optimiser": "#8c8c8c",
}


def duration(prediction: Prediction) -> float:
    """Return the seconds that a timeline shows: one round of the schedule, and the optimizer."""
    return max(span.end for span in prediction.spans) + prediction.closing_seconds


def legend(prediction: Prediction) -> list[str]:
    """Return the entries that explain a timeline's characters."""
    shown = {span.action.kind for span in prediction.spans}
    passes = [f"{mark[0]} {kind}" for kind, mark in _MARKS.items() if kind in shown]
    return [*passes, "U optimiser", ". idle", "(numbers are chunks)"]


def lane_spans(prediction: Prediction, lane: int) -> list[PredictedSpan]:
    """Return the predicted passes of one lane, in order."""
    return [span for span in prediction.spans if prediction.plan.lane_of[span.action.stage] == lane]


def optimizer_span(prediction: Prediction, lane: int) -> tuple[float, float]:
    """Return the start and end of a lane's optimizer step."""
    start = duration(prediction) - max(prediction.optimizer_seconds)
    return start, start + prediction.optimizer_seconds[lane]


def timeline(prediction: Prediction, width: int) -> list[str]:
    """Draw a row for each lane. A column shows what the lane does in the middle of its time."""
    scale = width / duration(prediction)
    rows = []
    for lane in range(len(prediction.plan.places)):
        cells = [("", ".")] * width
        pieces = [
            (f"{_MARKS[kind][0]}{chunk}", _MARKS[kind][1], start, end)
            for (kind, _, chunk), start, end in lane_spans(prediction, lane)
        ]
        for label, fill, start, end in [*pieces, ("U", "U", *optimizer_span(prediction, lane))]:
            for column in range(round(start * scale), min(width, round(end * scale))):
                cells[column] = label, fill
        rows.append("".join(_draw(*piece, len(list(run))) for piece, run in groupby(cells)))
    return rows


def _draw(label: str, fill: str, width: int) -> str:
    """Pad a pass's label to its width, or cut it to its letter if it does not fit."""
    return (label if len(label) <= width else label[0]).ljust(width, fill)
