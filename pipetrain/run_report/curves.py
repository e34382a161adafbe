"""The curves of several runs, with a chart for each metric."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from pipetrain.run_report.metrics_log import Row, as_number, scores_in
from pipetrain.run_report.subjects import Subject
from pipetrain.run_report.svg import inline_svg
from pipetrain.schema.metrics import LOWER_IS_BETTER, metric_title, sort_metrics

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("solid", "dashed", "dotted")
_TRAINING = {
    "loss": ("Training loss", "bits per token"),
    "lr": ("Learning rate", ""),
    "gnorm": ("Gradient norm", ""),
    "wps": ("Speed", "target tokens per second"),
}
_REDUNDANT = {"nll_loss"}  # It is the logarithm of the perplexity.
_MAY_BE_LOGARITHMIC = {"loss", "ppl", "gnorm"}
_BUCKETS = 400  # About one for each pixel across a chart.
_MOST_MARKERS = 40


@dataclass(frozen=True)
class Chart:
    """One metric over the updates."""

    title: str
    hint: str
    svg: Markup


def line_style(run: int) -> tuple[str, str]:
    """Return the colour and the dashes of a run's curves, as matplotlib and CSS both name them."""
    turn, colour = divmod(run, len(_COLOURS))
    return _COLOURS[colour], _DASHES[turn % len(_DASHES)]


def draw_charts(subjects: Sequence[Subject]) -> list[Chart]:
    """Draw each validation set's scores, and then the course of training."""
    charts = []
    validations = [subject.validations() for subject in subjects]
    for subset in dict.fromkeys(subset for sets in validations for subset in sets):
        runs = [sets.get(subset, []) for sets in validations]
        logged = {name: None for rows in runs for row in rows for name in row}
        for metric in sort_metrics(scores_in(logged).keys() - _REDUNDANT):
            title = metric_title(metric)
            title = title if title != title.lower() else title.capitalize()
            hint = "lower is better" if metric in LOWER_IS_BETTER else ""
            charts.append(_draw_chart(f"{title} on {subset}", hint, runs, metric))
    runs = [subject.metrics_log.training() for subject in subjects]
    for metric, (title, hint) in _TRAINING.items():
        if any(metric in row for rows in runs for row in rows):
            charts.append(_draw_chart(title, hint, runs, metric))
    return charts


def downsample(values: np.ndarray, buckets: int = _BUCKETS) -> np.ndarray:
    """Return the indices to draw: both ends, and each bucket's lowest, highest and first NaN."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), buckets):
        is_nan = np.isnan(values[bucket])
        kept.update(bucket[is_nan][:1])
        if len(finite := bucket[~is_nan]):
            kept.update(finite[[values[finite].argmin(), values[finite].argmax()]])
    return np.array(sorted(kept))


def _draw_chart(title: str, hint: str, runs: Sequence[Sequence[Row]], metric: str) -> Chart:
    """Draw one metric of each run that has logged it."""
    figure = Figure(figsize=(4.4, 2.6))
    axes = figure.add_axes((0.145, 0.17, 0.815, 0.79))
    hints, drawn = [hint], []
    for run, all_rows in enumerate(runs):
        rows = [row for row in all_rows if metric in row]
        values = np.array([as_number(row[metric]) for row in rows], dtype=float)
        kept = downsample(values)
        updates, values = np.array([rows[index]["num_updates"] for index in kept]), values[kept]
        colour, dashes = line_style(run)
        is_nan = np.isnan(values)
        axes.plot(
            updates[~is_nan],
            values[~is_nan],
            color=colour,
            linestyle=dashes,
            linewidth=1.5 if len(kept) < _BUCKETS else 0.8,
            alpha=1 if len(kept) < _BUCKETS else 0.75,  # A dense curve must not cover another.
            marker="o" if np.count_nonzero(~is_nan) <= _MOST_MARKERS else "",
            markersize=3,
        )
        if is_nan.any():
            top, along_top = np.ones(np.count_nonzero(is_nan)), axes.get_xaxis_transform()
            axes.plot(updates[is_nan], top, "x", color=colour, transform=along_top, clip_on=False)
            hints.append("× is not finite")
        drawn.append(values[~is_nan])
    finite = np.concatenate(drawn)
    # One spike would flatten all the rest on a linear scale.
    if metric in _MAY_BE_LOGARITHMIC and len(finite) and 0 < 20 * finite.min() < finite.max():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
        hints.append("log scale")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))
    axes.set_xlim(left=0)
    axes.set_xlabel("updates")
    axes.grid(axis="y")
    return Chart(title, ", ".join(filter(None, dict.fromkeys(hints))), inline_svg(figure))


def _format_tick(value: float, _position: int) -> str:
    """Return a short label, such as 20k or 5e-04."""
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:g}k"
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M"
    return f"{value:g}"
