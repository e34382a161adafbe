"""Trains the small model with fairseq and with pipetrain, and keeps both loss curves.

    python benchmarks/curves.py DATA --workdir FOLDER

The batches are the same; first weights and dropout masks are each tool's own. fairseq's model is
left in FOLDER/small/fairseq, for decoding.py.
"""

import shutil

import cases
import measure

INTERVAL = 25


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

    curves = {tool: [(r["num_updates"], r["loss"]) for r in own] for tool, own in rows.items()}
    cases.record(args, "curves", curves)
    for tool, curve in curves.items():
        print(f"{tool}: loss {curve[-1][1]:.3f} at update {curve[-1][0]:.0f}")


if __name__ == "__main__":
    main()
