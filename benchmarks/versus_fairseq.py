"""Training speed and memory beside fairseq's, on the same batches and cores, in turns.

    python benchmarks/versus_fairseq.py DATA --peer FOLDER [--cases iwslt reference]

DATA is any prepared corpus; the case `small` needs a joined dictionary. fairseq is installed in
FOLDER on first use. Both tools get the same flags.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import measure
from measure import Spread, Training

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.data.corpus import read_codec
from pipetrain.training.task import Task

PEER = Path(__file__).parent / "peer"

RECIPE = [
    *("--optimizer", "adam", "--adam-betas", "(0.9, 0.98)", "--weight-decay", 1e-4),
    *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", 0.1),
    *("--lr-scheduler", "inverse_sqrt", "--distributed-world-size", 1),
]
IWSLT = [
    *("--share-decoder-input-output-embed", "--dropout", 0.3, "--max-tokens", 4096),
    *("--lr", 5e-4, "--warmup-updates", 4000),
]
REFERENCE = [
    *("--arch", "transformer_iwslt_de_en_pipeline_parallel", "--pipeline-model-parallel"),
    *("--pipeline-balance", "[1,3,5,3,3,1]", "--pipeline-devices", "[0,1,0,2,3,0]"),
    *("--pipeline-chunks", 16, "--distributed-no-spawn"),
]
SMALL = [
    *("--arch", "transformer", "--share-all-embeddings", "--dropout", 0.1, "--max-tokens", 2048),
    *("--encoder-layers", 2, "--encoder-embed-dim", 128, "--encoder-ffn-embed-dim", 512),
    *("--decoder-layers", 2, "--encoder-attention-heads", 4, "--decoder-attention-heads", 4),
    *("--lr", 2e-3, "--warmup-updates", 300),
]

# Prints the operations per second of the fastest of a few large matrix products.
LIMIT = """
import sys, timeit, torch
a = torch.randn(4096, 2048, device=sys.argv[1])
print(2 * 4096 * 4096 * 2048 / min(timeit.repeat(lambda: (a @ a.T)[0, 0].item(), number=1)))
"""


@dataclass(frozen=True)
class Case:
    flags: list
    updates: int


CASES = {
    "iwslt": Case(["--arch", "transformer_iwslt_de_en", *IWSLT], updates=5),
    "reference": Case([*REFERENCE, *IWSLT], updates=5),
    "small": Case(SMALL, updates=40),
}


def fairseq(peer: Path, flags: list, updates: int, cores: int | None) -> Training:
    bare = ["--disable-validation", "--no-save", "--log-interval", 1, "--log-format", "json"]
    command = [peer / "bin/python", PEER / "launch.py", "train", *flags, *bare]
    done = measure.run([*command, "--max-update", updates, "--save-dir", peer / "unused"], cores)
    rows = map(json.loads, re.findall(r"train_inner \| (\{.*\})", done.output))
    return Training(**vars(done), rows=[{k: float(row[k]) for k in ("wpb", "wps")} for row in rows])


def operations_per_token(flags: list) -> float:
    """In the products with weights: two for each multiplication, and three products a step."""
    _, config = parse_arguments(COMMANDS["train"], lambda parser: None, list(map(str, flags)))
    return 6 * sum(block.cost for block in Task(config, read_codec(config.data)).make_blocks())


def compare(name: str, args: argparse.Namespace) -> None:
    case = CASES[name]
    flags = [args.data, *RECIPE, *case.flags, *["--cpu"] * (args.device == "cpu")]
    updates = args.updates or case.updates
    runs: dict[str, list[Training]] = {"fairseq": [], "pipetrain": []}
    limits = []
    for _ in range(args.repeats):
        runs["fairseq"].append(fairseq(args.peer, flags, updates, args.cores))
        product = measure.run([sys.executable, "-c", LIMIT, args.device], args.cores)
        limits.append(float(product.output.split()[0]))
        runs["pipetrain"].append(measure.train(*flags, updates=updates, cores=args.cores))
    if len({tuple(row["wpb"] for row in run.rows) for each in runs.values() for run in each}) > 1:
        sys.exit("the two tools did not train on the same batches")

    cost, limit = operations_per_token(flags), Spread.of(limits).median
    for tool, own in runs.items():
        speed = Spread.of(run.wps() for run in own)
        ratio = Spread.of(a.wps() / b.wps() for a, b in zip(own, runs["fairseq"], strict=True))
        print(
            f"| {name} | {tool} | {speed:,.0f} | {ratio:.2f} "
            f"| {speed.median * cost / limit:.0%} of {limit / 1e9:.0f} GFLOP/s "
            f"| {Spread.of(max(run.peaks) for run in own).median / 1e9:.2f} GB |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cores", type=int, help="all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, help="of each run; the first is not timed")
    args = parser.parse_args()
    if not (args.peer / "bin/fairseq-train").exists():
        subprocess.run([PEER / "install.sh", args.peer], check=True, stdout=sys.stderr)

    print(measure.machine(), end="\n\n")
    print("| Case | Tool | Target tokens/s | Ratio | Share of the limit | Peak host memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in args.cases:
        compare(name, args)


if __name__ == "__main__":
    main()
