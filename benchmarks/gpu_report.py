"""Runs the GPU tests and benchmarks within ten minutes, and writes one report to send to us.

    python benchmarks/gpu_report.py [--output gpu-report.md] [--minutes 9.5]

It needs no network and none of your data. The report has the hardware, the versions and what each
step printed. A step that fails or runs out of time is reported, and the next one still runs.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
from made_up_text import write_text

ROOT = Path(__file__).parents[1]
_LAST_CHARACTERS = 20_000
_DEVICES = """
import torch
print("torch", torch.__version__, "for CUDA", torch.version.cuda)
for index in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(index)
    print(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}")
if not torch.cuda.is_available():
    raise SystemExit("torch finds no GPU on this machine")
"""


def steps(folder: Path) -> list[tuple[str, int, list]]:
    """Each title, share of the time and command. Time that one leaves over goes to the rest."""
    data, python = folder / "data", sys.executable
    prepare = [*measure.PIPETRAIN, "prepare", "-s", "de", "-t", "en", "--joined-dictionary"]
    prepare += ["--trainpref", folder / "text/train", "--vocab-size", 10_000, "--destdir", data]
    timing = [data, "--repeats", 2, "--updates"]
    speed = [python, "benchmarks/gpu_speed.py", *timing, 100, "--only"]
    settings = [python, "benchmarks/settings.py", *timing, 30, "--device", "cuda", "--only"]
    tests = [python, "-m", "pytest", "-q", "--tb=short", "--numprocesses", 4, "-m"]
    return [
        ("Made-up data", 2, prepare),
        ("Tests", 12, [*tests, "gpu and not slow"]),
        ("IWSLT beside nn.Transformer", 6, [*speed, "iwslt"]),
        ("T5 beside transformers", 8, [*speed, "t5"]),
        ("Four chunks beside one", 6, [*speed, "chunks"]),
        ("bf16 beside fp32", 5, [*settings, "bf16"]),
        ("zero_bubble beside 1f1b", 7, [*settings, "zero_bubble"]),
        ("Slow tests", 14, [*tests, "gpu and slow"]),
    ]


def attempt(command: list, seconds: float) -> tuple[str, str]:
    """How it ended, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            stdout=printed,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        printed.seek(0)
        return outcome, printed.read()[-_LAST_CHARACTERS:].strip()


def write_report(output: Path, plan: list[tuple[str, int, list]], deadline: float) -> bool:
    """Whether every step passed."""
    passed = True
    for index, (title, share, command) in enumerate(plan):
        seconds = (deadline - time.monotonic()) * share / sum(step[1] for step in plan[index:])
        outcome, printed = attempt(command, max(0, seconds))
        print(f"{title}: {outcome}", flush=True)
        passed &= outcome == "passed"
        with output.open("a", encoding="utf-8") as report:
            report.write(f"\n## {title}: {outcome}\n\n````text\n{printed}\n````\n")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5)
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    if args.output.exists():
        sys.exit(f"{args.output} exists. Move it, or name another --output.")
    outcome, devices = attempt([sys.executable, "-c", _DEVICES], 60)
    if outcome != "passed":
        sys.exit(devices or f"looking for GPUs {outcome}")
    args.output.write_text(f"# pipetrain on a GPU\n\n{measure.machine()}\n\n{devices}\n", "utf-8")
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        write_text(Path(name) / "text", 20_000)
        passed = write_report(args.output, steps(Path(name)), deadline)
    print(f"wrote {args.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
