"""Training and decoding beside an earlier commit of pipetrain, in turns.

    python benchmarks/versus_commit.py DATA --commit 66fe9e8 --path MODEL

DATA is a prepared corpus with a test split, and MODEL was trained on it by that commit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cases
import measure
from measure import Spread

HERE = Path(__file__).parents[1]
UPDATES = {"small": 30, "iwslt": 3, "reference": 3}


def train(tree: Path, data: Path, case: str) -> float:
    flags = [data, *cases.FLAGS[case], "--cpu"]
    return measure.train(*flags, updates=UPDATES[case], cwd=tree).wps()


def decode(tree: Path, data: Path, model: Path, *flags: str) -> float:
    command = [*measure.PIPETRAIN, "evaluate", data, "--path", model, "--cpu", "--json", *flags]
    return json.loads(measure.run(command, cwd=tree).output.splitlines()[0])["sentences_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--path", type=Path, required=True, metavar="MODEL")
    parser.add_argument("--cases", nargs="*", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    data, model = args.data.resolve(), args.path.resolve()
    works: dict[str, Callable[[Path], float]] = {
        f"Training, {case}": lambda tree, case=case: train(tree, data, case) for case in args.cases
    }
    works["Decoding, one lane"] = lambda tree: decode(tree, data, model)
    works["Decoding, two lanes"] = lambda tree: decode(tree, data, model, "--pipeline-devices=0,1")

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
            slower += [name] * (ratio.high < 1)
    if slower:
        sys.exit(f"slower in every turn: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
