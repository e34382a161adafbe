"""The memory in which one very long pair trains, with and without attention dropout.

python benchmarks/long_pair.py [--tokens 8192]
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

import measure

MOST_GROWTH = 1.25
MODEL = [
    *("--arch", "transformer", "--encoder-layers", 1, "--decoder-layers", 1, "--dropout", 0.1),
    *("--optimizer", "adam", "--lr", 1e-4, "--bpe", "none", "-s", "de", "-t", "en", "--cpu"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=8192, help="on each side")
    tokens = parser.parse_args().tokens
    limits = ["--max-tokens", "--max-source-positions", "--max-target-positions"]
    flags = [*MODEL, *(word for limit in limits for word in (limit, tokens))]
    print(measure.machine(), end="\n\n")
    print("| Operators | Peak MiB | With attention dropout | Ratio | Seconds | With dropout |")
    print("| --- " * 6 + "|")
    missed, peaks = [], []
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        for language in ("de", "en"):
            words = random.Random(language).choices(range(500), k=tokens - 1)
            Path(folder, f"train.{language}").write_text(" ".join(f"w{n}" for n in words) + "\n")
        for name, switch in [("Fast", "1"), ("References", "0")]:
            os.environ["PIPETRAIN_KERNELS"] = switch
            runs = [
                measure.train(folder, *flags, "--attention-dropout", rate, updates=1)
                for rate in (0, 0.1)
            ]
            without, dropping = (max(run.peaks) >> 20 for run in runs)
            seconds = " | ".join(f"{run.seconds:.0f}" for run in runs)
            ratio = dropping / without
            print(f"| {name} | {without:,} | {dropping:,} | {ratio:.2f} | {seconds} |", flush=True)
            if ratio > MOST_GROWTH:
                missed.append(name)
            peaks.append(without)
    if peaks[1] > MOST_GROWTH * peaks[0]:
        sys.exit("the references take far more memory than the fast forms")
    if missed:
        sys.exit(f"dropout takes too much memory: {', '.join(missed)}")


if __name__ == "__main__":
    main()
