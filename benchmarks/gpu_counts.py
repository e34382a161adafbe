"""Counts what training and decoding ask of a GPU, on a simulated one, beside other tools.

    python benchmarks/gpu_counts.py [CASE...] [--details]

It needs no GPU and no data. All is in bf16. The counts are of kernel launches, waits of the host
for the device, bytes that the launches read and write, 16-bit products that are not aligned to 16
bytes, and the most memory held. They are not times. It fails if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests import simulator
from tests.simulator.building import Unavailable, simulated_environment

CASES = ["iwslt", "nllb", "lora", "adafactor", "loss", "t5", "decoding", "weights"]
_COLUMNS = {  # The title and unit of each of the counts.
    "launches": ("Launches", 1),
    "host_waits": ("Host waits", 1),
    "bytes_moved": ("MB moved", 1e6),
    "unaligned_products": ("Unaligned products", 1),
    "peak_bytes": ("Peak MB", 1e6),
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):g}"


def _print_cells(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_header(*titles: str) -> None:
    _print_cells(*titles)
    _print_cells(*["---"] * len(titles))


def _print_details(row) -> None:
    print(f"\n{row.work}, {row.tool}")
    for name, (title, unit) in _COLUMNS.items():
        parts = getattr(row.counts, name).most_common()
        print(f"  {title}: " + ", ".join(f"{key} {_number(n / unit)}" for key, n in parts))


def count(names: list[str], details: bool) -> bool:
    """Print the tables, and return whether all targets are met."""
    import counted_cases  # Only once the simulator is there.

    results = []
    _print_header("Work", "Tool", *(title for title, _ in _COLUMNS.values()))
    for name in names:
        with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
            os.environ["PIPETRAIN_CACHE"] = f"{folder}/cache"
            for result in getattr(counted_cases, name)(Path(folder)):
                results.append(result)
                if isinstance(result, counted_cases.Row):
                    sums = [getattr(result.counts, n).total() / u for n, (_, u) in _COLUMNS.items()]
                    _print_cells(result.work, result.tool, *map(_number, sums))

    targets = [result for result in results if isinstance(result, counted_cases.Target)]
    if targets:
        print()
        _print_header("Target", "pipetrain", "At most", "Below", "Met")
    for target in targets:
        peer = f"{target.peer[0]}: {_number(target.peer[1])}" if target.peer else ""
        met = "yes" if target.is_met else "NO"
        _print_cells(target.what, _number(target.value), _number(target.most), peer, met)
    for result in results:
        if details and isinstance(result, counted_cases.Row):
            _print_details(result)
    return all(target.is_met for target in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--details", action="store_true", help="list operators and source lines")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}. Choose among {', '.join(CASES)}.")
    if not simulator.is_active():
        try:
            os.execve(sys.executable, sys.orig_argv, simulated_environment())
        except Unavailable as reason:
            print(f"skipped: {reason}")
            return 0
    return 0 if count(args.cases or CASES, args.details) else 1


if __name__ == "__main__":
    sys.exit(main())
