"""Time and peak memory of `pipetrain prepare`, which should grow linearly and stay under 2 GB.

    python benchmarks/prepare.py --workdir /tmp/pipetrain-benchmarks

The text is generated: made-up words with a natural language's frequencies and sentence lengths.
WORKDIR/text-N and WORKDIR/prepared-N are left for other benchmarks.
"""

import argparse
import contextlib
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

MEMORY_LIMIT = 2e9
SLOWDOWN_LIMIT = 1.25  # of the time per pair, from the smallest corpus to the largest
WORDS = 500_000
HELD_OUT = 1000
LETTERS = {"de": ("nrstdhlgmbwfkzp", "eiauoäü"), "en": ("tnshrdlcmwfgpbv", "eaoiuy")}

# What `train` does with a prepared folder before its first update.
OPEN = """
import sys
from pipetrain.data.batching import make_batches, usable
from pipetrain.data.corpus import open_corpus
from pipetrain.data.report import report
from pipetrain.schema import DataConfig

corpus = open_corpus(DataConfig(path=sys.argv[1]), ["train", "valid"])
report(corpus, "train", 1024, 1024)
train = corpus.splits["train"]
make_batches(train.source.sizes, train.target.sizes, keep=usable(train, 1024, 1024),
             max_tokens=4096, batch_size=None, multiple=8, seed=1)
"""


def lexicon(rng, consonants, vowels):
    """Words by rank. Rare words are longer, and share syllables as real ones do."""
    parts = itertools.product(consonants, vowels, ["", *consonants[:6]])
    syllables = rng.permutation(["".join(part) for part in parts])
    weights = 1 / np.arange(3, len(syllables) + 3)
    drawn = rng.choice(syllables, (WORDS, 4), p=weights / weights.sum()).tolist()
    counts = np.searchsorted([60, 8000, 150_000], np.arange(WORDS)) + 1
    words = ["".join(row[:count]) for row, count in zip(drawn, counts, strict=True)]
    return np.array(words, dtype=object)


def write_text(folder, pairs):
    rng = np.random.default_rng(1)
    lexicons = {lang: lexicon(rng, *letters) for lang, letters in LETTERS.items()}
    shares = np.cumsum(1 / np.arange(2, WORDS + 2) ** 1.1)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for split, count in {"train": pairs, "valid": HELD_OUT, "test": HELD_OUT}.items():
        for start in range(0, count, 20_000):
            lengths = 1 + rng.gamma(3, 7, min(20_000, count - start)).astype(int)
            ranks = shares.searchsorted(rng.random(lengths.sum()) * shares[-1])
            for lang, words in lexicons.items():
                sentences = np.split(words[ranks], lengths.cumsum()[:-1])
                with (folder / f"{split}.{lang}").open("a", encoding="utf-8") as file:
                    file.writelines(f"{' '.join(row).capitalize()}.\n" for row in sentences)


def measure(*arguments):
    """Seconds, and the peak of the summed resident memory of a Python process and its children."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in tree))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"the measured command failed with status {process.returncode}")
    return time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--pairs", type=int, nargs="+", default=[160_000, 1_600_000])
    parser.add_argument("--bpe", choices=["sentencepiece", "none"], default="sentencepiece")
    args = parser.parse_args()

    print("| Pairs | Text | Preparing | Pairs/s | Peak memory | Opening and batching |")
    print("| --- | --- | --- | --- | --- | --- |")
    rates, peaks = [], []
    for pairs in sorted(args.pairs):
        text, prepared = args.workdir / f"text-{pairs}", args.workdir / f"prepared-{pairs}"
        write_text(text, pairs)
        shutil.rmtree(prepared, ignore_errors=True)
        seconds, peak = measure(
            *("-m", "pipetrain", "prepare", "-s", "de", "-t", "en", "--bpe", args.bpe),
            *(f"--{split}pref={text / split}" for split in ("train", "valid", "test")),
            f"--destdir={prepared}",
        )
        opening, _ = measure("-c", OPEN, prepared)
        size = sum(path.stat().st_size for path in text.glob("train.*"))
        rates.append(pairs / seconds)
        peaks.append(peak)
        print(
            f"| {pairs:,} | {size / 1e6:.0f} MB | {seconds:.1f} s | {rates[-1]:,.0f} "
            f"| {peak / 1e9:.2f} GB | {opening:.1f} s |",
            flush=True,
        )
    if max(peaks) >= MEMORY_LIMIT:
        sys.exit("failed: preparing took 2 GB or more")
    if rates[0] > SLOWDOWN_LIMIT * rates[-1]:
        sys.exit("failed: the time grew faster than the corpus")


if __name__ == "__main__":
    main()
