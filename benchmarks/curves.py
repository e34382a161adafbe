"""Trains the small model with fairseq and with pipetrain, and draws both loss curves.

    python benchmarks/curves.py DATA --workdir FOLDER

The batches are the same; first weights and dropout masks are each tool's own. The picture is
FOLDER/curves.png.
"""

import shutil
from pathlib import Path

import cases
import measure
from matplotlib.figure import Figure

INTERVAL = 25
LINES = {"fairseq": ("#999999", 3.5), "pipetrain": ("#1f6fb4", 1.2)}  # Colour and width.


def draw(rows: dict[str, list[dict]], picture: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for tool, (colour, width) in LINES.items():
        updates, losses = ([row[key] for row in rows[tool]] for key in ("num_updates", "loss"))
        axes.plot(updates, losses, label=tool, color=colour, linewidth=width)
    axes.set(xlabel="Update", ylabel="Training loss, in bits")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = cases.common_parser(__doc__)
    parser.add_argument("--updates", type=int, default=2000)
    args = parser.parse_args()
    folder = args.workdir / "small"
    shutil.rmtree(folder, ignore_errors=True)  # Both tools would resume.
    flags = [args.data, *cases.FLAGS["small"], *cases.device_flags(args), "--no-epoch-checkpoints"]
    flags += ["--max-update", args.updates, "--save-dir"]

    peer = cases.fairseq(args, "train")
    rows = {"fairseq": cases.train_peer(peer, [*flags, folder / "fairseq"], args, INTERVAL).rows}
    ours = [*flags, folder / "pipetrain", "--disable-validation", "--log-interval", INTERVAL]
    measure.run([*measure.PIPETRAIN, "train", *ours], args.cores)
    rows["pipetrain"] = measure.metrics(folder / "pipetrain", "train_inner")

    for tool, own in rows.items():
        print(f"{tool}: loss {own[-1]['loss']:.3f} at update {own[-1]['num_updates']:.0f}")
    draw(rows, args.workdir / "curves.png")


if __name__ == "__main__":
    main()
