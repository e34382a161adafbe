"""Times `pipetrain report --html` on a run with 100,000 logged updates, and weighs its page.

python -m benchmarks.report
"""

import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UPDATES, ROUNDS = 100_000, 3
MOST_SECONDS, MOST_BYTES = 10, 5_000_000
_STORED_RUN = Path(__file__).parents[1] / "tests/checkpoints/format_3"


def write_long_run(folder: Path, updates: int = UPDATES) -> Path:
    """Make a run with a noisy row for each update, and a validation after every hundredth."""
    shutil.copytree(_STORED_RUN, folder)
    rng = random.Random(0)
    with (folder / "metrics.jsonl").open("w", encoding="utf-8") as file:
        for update in range(1, updates + 1):
            loss = 3 + 7 / update**0.25 + rng.gauss(0, 0.1)
            row = {"epoch": 1 + update // 1000, "loss": loss, "nll_loss": loss - 1}
            row |= {"ppl": 2 ** (loss - 1), "wps": rng.gauss(9000, 300), "ups": rng.gauss(3, 0.1)}
            row |= {"wpb": rng.gauss(3000, 50), "bsz": rng.gauss(100, 9)}
            clock = {"num_updates": update, "wall": update / 3}
            training = {"lr": 0.01 / math.sqrt(update), "gnorm": rng.lognormvariate(0, 0.2)}
            print(json.dumps({"event": "train_inner", **row, **training, **clock}), file=file)
            if update % 100 == 0:
                scores = {"bleu": 130 / loss, "chrf": 200 / loss, "ter": 12 * loss}
                print(json.dumps({"event": "valid", **row, **scores, **clock}), file=file)
    return folder


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        run, page = write_long_run(Path(scratch, "run")), Path(scratch, "report.html")
        command = [sys.executable, "-m", "pipetrain", "report", str(run), "--html", str(page)]
        times = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            times.append(time.perf_counter() - start)
        size = page.stat().st_size
    listed = ", ".join(f"{seconds:.1f}" for seconds in times)
    print(f"{UPDATES:,} logged updates: {listed} s with the start of Python; limit {MOST_SECONDS}")
    print(f"the page has {size / 1e6:.2f} MB; limit {MOST_BYTES / 1e6:g}")
    return int(min(times) >= MOST_SECONDS or size >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
