"""A save after a signal on four `native` lanes, beside a plain write and sync of as many bytes.

    python benchmarks/saving.py [--folder DIR]
    python benchmarks/saving.py --layers 2 --width 256

The default model has 430M weights, and needs 9 GB of memory and 12 GB of disk. A save is timed from
the log's line for the last update to the line that says that the run has stopped.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import measure
from measure import Spread

TIME_LIMIT = 1.5  # Times the plain write.
LORA_LIMIT = 0.05  # Of the bytes that full training saves.
LANES = 4
WORDS = 18_000
LAST = "checkpoint_last.safetensors"


class Save(NamedTuple):
    size: int
    seconds: float
    until_exit: float
    """The seconds from the signal to the command's end, with the rest of the update."""


def write_corpus(folder: Path) -> Path:
    """Write short pairs in which each word stands once."""
    folder.mkdir()
    text = "".join(f"w{word} w{word + 1}\n" for word in range(0, WORDS, 2))
    for lang in ("de", "en"):
        (folder / f"train.{lang}").write_text(text)
    return folder


def training_flags(layers: int, width: int) -> list[object]:
    sizes = {"layers": layers, "embed-dim": width, "ffn-embed-dim": 4 * width}
    blocks = 2 * layers + 4
    balance = [len(range(lane, blocks, LANES)) for lane in range(LANES)]
    return [
        *("--cpu", "-s", "de", "-t", "en", "--bpe", "none", "--share-all-embeddings"),
        *("--arch", "transformer", "--optimizer", "adam", "--lr", 1e-5, "--batch-size", 1),
        *(
            f"--{side}-{key}={size}"
            for side in ("encoder", "decoder")
            for key, size in sizes.items()
        ),
        *("--disable-validation", "--log-interval", 1, "--pipeline-backend", "native"),
        *("--pipeline-devices", ",".join(map(str, range(LANES))), "--pipeline-chunks", 1),
        *("--pipeline-balance", ",".join(map(str, balance))),
    ]


def signalled_save(flags: list[object], run: Path, lora_rank: int = 0) -> Save:
    """Train until the first update is logged, send SIGTERM, and measure the save that follows."""
    command = [*measure.PIPETRAIN, "train", *flags, "--lora-rank", lora_rank, "--save-dir", run]
    log, signalled, updated, stopped = [], 0.0, 0.0, 0.0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            log.append(line)
            if "wps" in line:
                updated = time.perf_counter()
                if not signalled:
                    signalled = updated
                    process.send_signal(signal.SIGTERM)
            elif "stopped by SIGTERM" in line:
                stopped = time.perf_counter()
    if process.returncode != 128 + signal.SIGTERM:
        sys.exit("".join(log))
    return Save((run / LAST).stat().st_size, stopped - updated, time.perf_counter() - signalled)


def plain_write(path: Path, size: int) -> float:
    """Return the seconds that one process takes to write and sync a new file of `size` bytes."""
    block = memoryview(os.urandom(16 << 20))
    started = time.perf_counter()
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


def print_row(name: str, turns: list[tuple[Save, float]]) -> Spread:
    """Print the figures of some saves and their plain writes, and return the ratio of the two."""
    ratio = Spread.of(save.seconds / plain for save, plain in turns)
    cells = [
        f"{turns[0][0].size / 1e9:.3f} GB",
        f"{Spread.of(save.seconds for save, _ in turns):.2f} s",
        f"{Spread.of(save.seconds / save.size * 1e9 for save, _ in turns):.2f}",
        f"{Spread.of(plain for _, plain in turns):.2f} s",
        f"{ratio:.2f}",
        f"{Spread.of(save.until_exit for save, _ in turns):.1f} s",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=14, help="of the encoder, and of the decoder")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to be measured")
    args = parser.parse_args()

    print(measure.machine(), end="\n\n")
    print("| Training | Saved | Save | Seconds a GB | Plain write | Ratio | Signal to exit |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name).absolute()
        os.environ["PIPETRAIN_CACHE"] = str(folder / "cache")
        flags = [write_corpus(folder / "data"), *training_flags(args.layers, args.width)]

        def turn(run: Path, *more: object, lora_rank: int = 0) -> tuple[Save, float]:
            shutil.rmtree(run, ignore_errors=True)
            os.sync()
            save = signalled_save([*flags, *more], run, lora_rank)
            return save, plain_write(folder / "plain", save.size)

        full = [turn(folder / "full") for _ in range(args.repeats)]
        ratio = print_row("All weights", full)
        base = "--finetune-from-model", folder / "full"
        lora = turn(folder / "lora", *base, lora_rank=args.lora_rank)
        print_row(f"LoRA of rank {args.lora_rank}", [lora])
        frozen = sum(path.stat().st_size for path in folder.glob("lora/frozen_*"))
    small = lora[0].size
    share = small / full[0][0].size
    print(
        f"\nThe model has {frozen / 4e6:.0f}M weights. With LoRA, a save has {share:.1%} of the "
        f"bytes of full training's, and {small / (small + frozen):.1%} of those of its own final "
        "checkpoint."
    )
    if ratio.median > TIME_LIMIT:
        sys.exit(f"a save takes more than {TIME_LIMIT} times a plain write")
    if share >= LORA_LIMIT:
        sys.exit(f"a save with LoRA has {LORA_LIMIT:.0%} of the bytes or more")


if __name__ == "__main__":
    main()
