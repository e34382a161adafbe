"""Draws the results that versus_fairseq.py, decoding.py and curves.py left in a folder.

python benchmarks/chart.py WORKDIR docs/benchmarks.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {
    "train-iwslt": "Train IWSLT model, unsplit",
    "train-reference": "Train IWSLT model, six stages",
    "train-small": "Train small model",
    "decode-small": "Beam 5, small model",
    "decode-iwslt": "Beam 5, IWSLT-sized",
}
COLOURS = {"fairseq": "#777777", "pipetrain": "#1f6fb4"}


def draw_ratios(axes, results):
    names = [name for name in reversed(TITLES) if name in results]
    for row, name in enumerate(names):
        median, low, high = (results[name][key] for key in ("median", "low", "high"))
        axes.barh(row, median, 0.6, xerr=[[median - low], [high - median]], color="#8fbce0")
        axes.annotate(f"  {median:.1f}×", (high, row), va="center")
    axes.axvline(1, color=COLOURS["fairseq"], linestyle="--")
    axes.set_yticks(range(len(names)), [TITLES[name] for name in names])
    axes.set(title="Speed, with fairseq as 1", xlabel="Median and range")
    axes.margins(x=0.15)


def draw_curves(axes, curves):
    for (tool, curve), width in zip(curves.items(), (3.5, 1.2), strict=True):
        axes.plot(*zip(*curve, strict=True), label=tool, color=COLOURS[tool], linewidth=width)
    axes.set(title="Training loss of the small model", xlabel="Update", ylabel="Bits per token")
    axes.legend(frameon=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workdir", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = {p.stem: json.loads(p.read_text()) for p in args.workdir.glob("results/*.json")}
    if "curves" not in results:
        parser.error(f"{args.workdir} has no loss curves. Run curves.py first.")
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_ratios(left, results)
    draw_curves(right, results["curves"])
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
