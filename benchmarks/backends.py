"""What a second lane gains on each backend, and how a worker's memory follows its share.

    python benchmarks/backends.py speed DATA
    python benchmarks/backends.py memory DATA
    python benchmarks/backends.py decoding DATA --path MODEL

DATA is any prepared corpus. Training takes transformer_iwslt_de_en, in 16 chunks. Every run has
the same batches, and the baseline is one lane of `streams`, with no cost of communication.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import measure
from measure import Spread, Training

SPEEDUPS = {"streams": 1.6, "native": 1.5, "rpc": 1.5}
DECODING_SPEEDUP = 1.5
MEMORY_SLACK = 0.15  # of the whole model's memory. Early stages keep more chunks in flight.
UNEVEN = [1, 3, 5, 7]

MODEL = [
    *("--cpu", "--arch", "transformer_iwslt_de_en", "--share-decoder-input-output-embed"),
    *("--optimizer", "adam"),
    *("--dropout", 0.3, "--label-smoothing", 0.1, "--lr", 1e-4, "--pipeline-chunks", 16),
]
NEXT_TO_NO_MODEL = [
    *("--encoder-embed-dim", 8, "--encoder-ffn-embed-dim", 8),
    *("--decoder-embed-dim", 8, "--decoder-ffn-embed-dim", 8),
]


def parameters(run: Training) -> list[int]:
    """Of each stage, from the table in the log."""
    counts = re.findall(r"^ +\d+ +cpu\S* +([\d,]+) ", run.output, re.MULTILINE)
    return [int(count.replace(",", "")) for count in counts]


def speed(flags: list, args: argparse.Namespace) -> list[str]:
    lanes = ["--pipeline-devices", "0,1", "--pipeline-balance", args.balance]
    runs: dict[str, list[Training]] = {name: [] for name in ["baseline", *args.backends]}
    for _ in range(args.repeats):  # In turns, so that a drifting machine slows all alike.
        runs["baseline"].append(measure.train(*flags, updates=args.updates, cores=1))
        for name in args.backends:
            two = [*flags, *lanes, "--pipeline-backend", name]
            runs[name].append(measure.train(*two, updates=args.updates, cores=2))

    print("| Backend | Lanes and cores | Balance | Target tokens/s | Speed-up | Target |")
    print("| --- | --- | --- | --- | --- | --- |")
    baseline, missed = runs["baseline"], []
    print(f"| streams | 1 | [16] | {Spread.of(run.wps() for run in baseline):.0f} | | |")
    for name in args.backends:
        pairs = list(zip(baseline, runs[name], strict=True))
        gain = Spread.of(two.wps() / one.wps() for one, two in pairs)
        chosen = re.findall(
            r"chose --pipeline-balance (\S+)", "".join(r.output for r in runs[name])
        )
        print(
            f"| {name} | 2 | {', '.join(sorted(set(chosen))) or args.balance} "
            f"| {Spread.of(run.wps() for run in runs[name]):.0f} | {gain:.2f} | {SPEEDUPS[name]} |"
        )
        if gain.median < SPEEDUPS[name]:
            missed.append(f"{name} gains only {gain.median:.2f} times")
        if any(abs(two.rows[-1]["loss"] / one.rows[-1]["loss"] - 1) > 1e-4 for one, two in pairs):
            missed.append(f"{name} reaches another loss than one lane")
    return missed


def decoding(flags: list, args: argparse.Namespace) -> list[str]:
    def evaluate(cores: int, *more: object) -> dict:
        command = ["evaluate", args.data, "--path", args.path, "--cpu", "--json", *more]
        return json.loads(measure.run([*measure.PIPETRAIN, *command], cores).output.splitlines()[0])

    lanes = ["--pipeline-devices", "0,1", "--pipeline-balance", args.balance]
    runs: dict[str, list[dict]] = {name: [] for name in ["baseline", *args.backends]}
    for _ in range(args.repeats):
        runs["baseline"].append(evaluate(1))
        for name in args.backends:
            runs[name].append(evaluate(2, *lanes, "--pipeline-backend", name))

    print("| Backend | Sentences/s | Speed-up | BLEU |\n| --- | --- | --- | --- |")
    missed, baseline = [], runs["baseline"]
    for name, own in runs.items():
        speeds = [[run["sentences_per_second"] for run in each] for each in (baseline, own)]
        gain = Spread.of(two / one for one, two in zip(*speeds, strict=True))
        print(f"| {name} | {Spread.of(speeds[1]):.1f} | {gain:.2f} | {own[0]['bleu']:.4f} |")
        if name != "baseline" and gain.median < DECODING_SPEEDUP:
            missed.append(f"{name} gains only {gain.median:.2f} times")
        if {run["chrf"] for run in own} != {baseline[0]["chrf"]}:
            missed.append(f"{name} gives other translations than one lane")
    return missed


def memory(flags: list, args: argparse.Namespace) -> list[str]:
    # The second update is the first with both Adam's state and activations.
    floor = measure.train(*flags, *NEXT_TO_NO_MODEL, updates=2, cores=1).peaks[0]
    whole = measure.train(*flags, updates=2, cores=1)
    total = parameters(whole)[0]
    print("| Process | Share of the parameters | Peak MiB | Share of the model's memory |")
    print("| --- | --- | --- | --- |")

    def row(name: str, count: int, peak: int) -> float:
        """By how much its share of the memory exceeds its share of the parameters."""
        held = max(0, peak - floor) / (whole.peaks[0] - floor)
        print(f"| {name} | {count / total:.0%} | {peak / 2**20:.0f} | {held:.0%} |", flush=True)
        return held - count / total

    row("Python, torch and the data", 0, floor)
    row("one lane", total, whole.peaks[0])
    missed = []
    for name in [name for name in args.backends if name != "streams"]:
        split = ["--pipeline-balance", UNEVEN, "--pipeline-devices", [*range(len(UNEVEN))]]
        run = measure.train(*flags, *split, "--pipeline-backend", name, updates=2)
        titles = ["driver" if name == "rpc" else "launcher"]
        titles += [f"worker {lane}" for lane in range(len(UNEVEN))]
        for title, count, peak in zip(titles, [0, *parameters(run)], run.peaks, strict=True):
            if row(f"{name} {title}", count, peak) > MEMORY_SLACK:
                missed.append(f"{name}'s {title} holds more than its share")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["speed", "memory", "decoding"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--path", metavar="MODEL", help="to decode with")
    parser.add_argument("--backends", nargs="+", choices=SPEEDUPS, default=list(SPEEDUPS))
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--balance", default="auto", help="of the two lanes")
    parser.add_argument("--updates", type=int, default=6, help="in a run; the first is not timed")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(measure.machine(), end="\n\n")
    part = {"speed": speed, "memory": memory, "decoding": decoding}[args.part]
    if missed := part([args.data, *MODEL, "--max-tokens", args.max_tokens], args):
        sys.exit(f"failed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
