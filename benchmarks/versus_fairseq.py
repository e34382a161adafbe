"""Training speed and memory beside fairseq's, on the same batches and cores, in turns.

    python benchmarks/versus_fairseq.py DATA --workdir FOLDER [--cases iwslt reference]

Both tools get the same flags. The case `small` needs a joined dictionary. Where fairseq cannot be
installed, `--baseline plain` takes an unsplit loop over torch's nn.Transformer instead.
"""

import argparse
import sys

import cases
import measure
from measure import Spread, Training

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.data.opening import read_tokenizer
from pipetrain.models.task import Task

UPDATES = {"iwslt": 9, "reference": 9, "small": 40}

# Prints the operations per second of the fastest of a few large matrix products.
LIMIT = """
import sys, timeit, torch
a = torch.randn(4096, 2048, device=sys.argv[1], dtype=getattr(torch, sys.argv[2]))
print(2 * 4096 * 4096 * 2048 / min(timeit.repeat(lambda: (a @ a.T)[0, 0].item(), number=1)))
"""


def operations_per_token(flags: list) -> float:
    """In the products with weights: two for each multiplication, and three products a step."""
    _, config = parse_arguments(COMMANDS["train"], lambda parser: None, list(map(str, flags)))
    return 6 * sum(block.cost for block in Task(config, read_tokenizer(config.data)).blocks())


def compare(name: str, args: argparse.Namespace) -> None:
    flags = [args.data, *cases.FLAGS[name], *cases.device_flags(args), *["--bf16"] * args.bf16]
    updates = args.updates or UPDATES[name]
    peer = [sys.executable, cases.PEER / "plain.py"]
    if args.baseline == "fairseq":
        peer = [*cases.fairseq(args, "train"), "--no-save", "--save-dir", args.workdir / "unused"]
    product = [sys.executable, "-c", LIMIT, args.device, "bfloat16" if args.bf16 else "float32"]

    theirs: list[Training] = []
    ours: list[Training] = []
    limits = []
    for _ in range(args.repeats):
        theirs.append(cases.train_peer(peer, [*flags, "--max-update", updates], args))
        limits.append(float(measure.run(product, args.cores).output.split()[0]))
        ours.append(measure.train(*flags, updates=updates, cores=args.cores))
    if len({tuple(row["wpb"] for row in run.rows) for run in theirs + ours}) > 1:
        sys.exit("the two tools did not train on the same batches")

    cost, limit = operations_per_token(flags), Spread.of(limits).median
    for tool, own in [(args.baseline, theirs), ("pipetrain", ours)]:
        speed = Spread.of(run.wps() for run in own)
        ratio = Spread.of(a.wps() / b.wps() for a, b in zip(own, theirs, strict=True))
        print(
            f"| {name} | {tool} | {speed:,.0f} | {ratio:.2f} "
            f"| {speed.median * cost / limit:.0%} of {limit / 1e9:.0f} GFLOP/s "
            f"| {Spread.of(max(run.peaks) for run in own).median / 1e9:.2f} GB |",
            flush=True,
        )


def main() -> None:
    parser = cases.common_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--baseline", choices=["fairseq", "plain"], default="fairseq")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, help="of each run; the first is not timed")
    args = parser.parse_args()

    print(measure.machine(), end="\n\n")
    print("| Case | Tool | Target tokens/s | Ratio | Share of the limit | Peak host memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in args.cases:
        compare(name, args)


if __name__ == "__main__":
    main()
