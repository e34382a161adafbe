"""A forecast's timeline as a picture."""

from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from pipetrain.errors import UserError
from pipetrain.planning.blocks import describe_blocks
from pipetrain.planning.plan import format_list
from pipetrain.planning.timeline import PASS_COLOURS, duration, optimizer_span
from pipetrain.system.extras import import_extra

if TYPE_CHECKING:
    from pipetrain.profiling.forecast import Forecast

_FORMATS = (".png", ".svg", ".pdf")
_DIGITS_ACROSS = 130  # This many digits fit side by side in the picture's width.


def check_target(path: Path) -> None:
    """Refuse a path that cannot take the picture, before time is spent on the profile."""
    import_extra("matplotlib", "plot")
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UserError(f"--plot has {path}. Name a file that ends in {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise UserError(f"--plot has {path}, but there is no folder {path.parent}. Make it first.")


def draw(forecast: "Forecast", path: Path, suffix: str) -> None:
    """Draw the predicted timeline into `path`, in the format that `suffix` names."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    prediction, plan = forecast.prediction, forecast.prediction.plan
    total = 1000 * duration(prediction)
    figure = Figure(figsize=(13, 1.5 + 0.45 * len(plan.stages)), layout="constrained")
    axes, shown = figure.subplots(), set()
    # A row for each stage. The rows of one lane touch, and never work at the same time.
    stages = sorted(range(len(plan.stages)), key=plan.lane_of.__getitem__)
    rows = {stage: row + 0.3 * plan.lane_of[stage] for row, stage in enumerate(stages)}
    for stage, row in rows.items():
        bars: list[tuple[str, str, float, float]] = [
            (kind, str(chunk), start, end)
            for (kind, span_stage, chunk), start, end in prediction.spans
            if span_stage == stage
        ]
        bars.append(("optimiser", "", *optimizer_span(prediction, plan.lane_of[stage])))
        extents = [(1000 * start, 1000 * (end - start)) for *_, start, end in bars]
        colours = [PASS_COLOURS[kind] for kind, *_ in bars]
        axes.broken_barh(extents, (row - 0.5, 1), color=colours, edgecolor="white", lw=0.5)
        for (kind, label, *_), (left, width) in zip(bars, extents, strict=True):
            shown.add(kind)
            if width > total * len(label) / _DIGITS_ACROSS:
                axes.text(left + width / 2, row, label, ha="center", va="center", fontsize=8)
    names = [f"{plan.devices[stage]}, stage {stage}" for stage in rows]
    axes.set_yticks(list(rows.values()), names, fontsize=9)
    blocks = [[prediction.work.blocks[index] for index in plan.stages[stage]] for stage in rows]
    held = [fill(describe_blocks(run), 44, max_lines=3, placeholder=" …") for run in blocks]
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(list(rows.values()), held, fontsize=7, parse_math=False)
    axes.set(xlim=(0, total), ylim=(max(rows.values()) + 0.7, -0.7))
    axes.set_xlabel("milliseconds (numbers are chunks)")
    axes.set_title(
        f"Prediction for balance {format_list(plan.balance)}, {forecast.chunks} chunk(s), "
        f"{prediction.work.schedule}: {forecast.wps:,.0f} wps, bubble {prediction.bubble:.0%}",
        loc="left",
        fontsize=11,
    )
    axes.spines[["top", "right"]].set_visible(False)
    keys = [
        Patch(color=colour, label=kind) for kind, colour in PASS_COLOURS.items() if kind in shown
    ]
    figure.legend(handles=keys, loc="outside lower right", ncols=len(keys), frameon=False)
    figure.savefig(path, format=suffix[1:], dpi=100)
