"""Training and decoding beside an earlier commit of pipetrain, in turns.

    python benchmarks/versus_commit.py DATA --commit main --path MODEL

That commit must have prepared DATA, with a test split, and trained MODEL on it. Without MODEL, only
training is compared.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cases
import measure
from measure import Spread

HERE = Path(__file__).parents[1]
UPDATES = {"small": 30, "iwslt": 9, "reference": 9, "narrow": 20}


def train(data: Path, case: str, precision: list[str], updates: int, tree: Path) -> float:
    flags, cores = [data, *cases.FLAGS[case], "--cpu", *precision], 1 if case == "narrow" else None
    return measure.train(*flags, updates=updates, cores=cores, cwd=tree).wps()


def decode(data: Path, model: Path, devices: str, tree: Path) -> float:
    flags = ["--pipeline-devices", devices]
    command = [*measure.PIPETRAIN, "evaluate", data, "--path", model, "--cpu", "--json", *flags]
    return json.loads(measure.run(command, cwd=tree).output.splitlines()[0])["sentences_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--path", type=lambda path: Path(path).resolve(), metavar="MODEL")
    parser.add_argument("--cases", nargs="*", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="train in bf16")
    parser.add_argument("--updates", type=int, help="by default, enough for each case in fp32")
    args = parser.parse_args()
    data, model = args.data.resolve(), args.path
    flags = ["--bf16"] if args.bf16 else []
    works: dict[str, Callable[[Path], float]] = {
        f"Training, {case}": partial(train, data, case, flags, args.updates or UPDATES[case])
        for case in args.cases
    }
    if model:
        works["Decoding, one lane"] = partial(decode, data, model, "0")
        works["Decoding, two lanes"] = partial(decode, data, model, "0,1")

    print(measure.machine(), end="\n\n")
    print(f"| Work | {args.commit} | Now | Ratio |\n| --- | --- | --- | --- |")
    slower = []
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as before:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=HERE)
        subprocess.run(["tar", "-x", "-C", before], input=archive, check=True)
        for name, work in works.items():
            # `python -m` takes the package from the working folder.
            turns = [(work(Path(before)), work(HERE)) for _ in range(args.repeats)]
            old, new = map(Spread.of, zip(*turns, strict=True))
            ratio = Spread.of(now / then for then, now in turns)
            print(f"| {name} | {old:,.0f} | {new:,.0f} | {ratio:.2f} |", flush=True)
            if ratio.high < 1:
                slower.append(name)
    if slower:
        sys.exit(f"slower in every turn: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
