"""What one setting gains over another, in turns on the same batches.

    python benchmarks/settings.py DATA [--only zero_bubble] [--device cuda]

DATA is a prepared corpus with a joined dictionary. On a GPU, all that is not said to be fp32 is in
bf16, and two lanes share a device if there is only one.
"""

import argparse
import sys
from pathlib import Path

import cases
import measure
from measure import Spread

_TWO_LANES = "--pipeline-devices 0,1 --pipeline-share-devices --pipeline-chunks 3"
COMPARISONS = {  # The case, the flags of both, and those of the baseline and of the other.
    "zero_bubble": (
        "iwslt",
        f"{_TWO_LANES} --pipeline-balance 10,6",
        "--pipeline-schedule 1f1b",
        "--pipeline-schedule zero_bubble",
    ),
    "chunks": ("iwslt", "", "--pipeline-chunks 1", "--pipeline-chunks 4"),
    "bf16": ("iwslt", "", "common.bf16=false", "common.bf16=true"),
    "bf16-small": ("small", "", "common.bf16=false", "common.bf16=true"),
}


def compare(name: str, args: argparse.Namespace) -> None:
    case, both, *sides = COMPARISONS[name]
    flags = [args.data, *cases.FLAGS[case], "--cpu" if args.device == "cpu" else "--bf16"]
    turns = [
        [measure.train(*flags, *f"{both} {own}".split(), updates=args.updates) for own in sides]
        for _ in range(args.repeats)
    ]
    speeds = [Spread.of(run.wps() for run in runs) for runs in zip(*turns, strict=True)]
    ratio = Spread.of(other.wps() / base.wps() for base, other in turns)
    cells = [case, *(f"`{side}`: {speed:,.0f}" for side, speed in zip(sides, speeds, strict=True))]
    print(f"| {' | '.join(cells)} | {ratio:.2f} |", flush=True)
    gaps = [abs(other.rows[-1]["loss"] / base.rows[-1]["loss"] - 1) for base, other in turns]
    if name == "zero_bubble" and max(gaps) > 1e-4:
        sys.exit("the two schedules reach different losses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--updates", type=int, default=9, help="in a run; the first is not timed")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(measure.machine(), end="\n\n")
    print("| Model | Baseline, target tokens/s | Other | Ratio |\n| --- | --- | --- | --- |")
    for name in args.only:
        compare(name, args)


if __name__ == "__main__":
    main()
