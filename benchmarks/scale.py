"""Time and memory as the corpus, the run and the input to translate grow. Needs 3 GB of disk.

python benchmarks/scale.py
python benchmarks/scale.py --only tables
"""

import argparse
import itertools
import resource
import shutil
import sys
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

from made_up_text import write_text
from measure import PIPETRAIN, machine, run, train

MEMORY_LIMIT = 2e9
START_LIMIT = 10  # Seconds.
SLOWDOWN_LIMIT = 1.25  # Of the time per pair, from the smallest corpus to the largest.
GROWTH_LIMIT = 1.05  # Of memory, from the second quarter of a command's time to the last.

# So small that whatever else grows stands out.
MODEL = [
    *("--arch", "transformer_tiny", "--share-all-embeddings", "--cpu", "--max-tokens", 256),
    *("--optimizer", "adam"),
    *("--encoder-layers", 1, "--decoder-layers", 1, "--encoder-embed-dim", 32),
    *("--pipeline-balance", "3,3", "--pipeline-chunks", 2),
]
CLEANING = [
    *("--remove-duplicates", "--max-length-ratio", 1.5, "--remove-overlap"),
    *("--hold-out-valid", 2000, "--hold-out-test", 2000),
]
# A file's start, each pair, and its end.
TABLES = {
    "tsv": ("", "{}\t{}\n", ""),
    "tmx": (
        '<tmx version="1.4">\n<body>\n',
        '<tu>\n  <tuv xml:lang="de"><seg>{}</seg></tuv>\n'
        '  <tuv xml:lang="en"><seg>{}</seg></tuv>\n</tu>\n',
        "</body>\n</tmx>\n",
    ),
}


def prepare_and_start(folder, sizes):
    print("| Pairs | Text | Preparing | Pairs/s | Peak memory | Start, one update and exit |")
    print("| --- | --- | --- | --- | --- | --- |")
    rates = []
    for pairs in sizes:
        text, prepared = folder / f"text-{pairs}", folder / f"prepared-{pairs}"
        prefixes = [f"--{split}pref={text / split}" for split in ("train", "valid", "test")]
        done = run([*PIPETRAIN, "prepare", "-s=de", "-t=en", *prefixes, f"--destdir={prepared}"])
        start = train(prepared, *MODEL, updates=1).seconds
        size = sum(path.stat().st_size for path in text.glob("train.*"))
        rates.append(pairs / done.seconds)
        print(
            f"| {pairs:,} | {size / 1e6:.0f} MB | {done.seconds:.1f} s | {rates[-1]:,.0f} "
            f"| {done.peak / 1e9:.2f} GB | {start:.1f} s |",
            flush=True,
        )
        if done.peak >= MEMORY_LIMIT:
            yield f"preparing {pairs:,} pairs took 2 GB or more"
        if start > START_LIMIT:
            yield f"training on {pairs:,} pairs took over {START_LIMIT} seconds to start"
    if rates[0] > SLOWDOWN_LIMIT * rates[-1]:
        yield "the time to prepare grew faster than the corpus"


def clean_tables(folder, sizes):
    print("| Table | Pairs | Size | Preparing | CPU time | Pairs per CPU second | Peak memory |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for ending in TABLES:
        rates = []
        for pairs in sizes:
            table, prepared = folder / f"corpus.{ending}", folder / "cleaned"
            write_table(table, folder / f"text-{pairs}")
            flags = ["-s=de", "-t=en", f"--trainpref={table}", f"--destdir={prepared}", *CLEANING]
            before = cpu_seconds()
            done = run([*PIPETRAIN, "prepare", *flags])
            seconds = cpu_seconds() - before
            rates.append(pairs / seconds)
            print(
                f"| {ending.upper()} | {pairs:,} | {table.stat().st_size / 1e6:.0f} MB "
                f"| {done.seconds:.0f} s | {seconds:.0f} s | {rates[-1]:,.0f} "
                f"| {done.peak / 1e9:.2f} GB |",
                flush=True,
            )
            table.unlink()
            shutil.rmtree(prepared)
            if done.peak >= MEMORY_LIMIT:
                yield f"cleaning {pairs:,} pairs of {ending} took 2 GB or more"
        if rates[0] > SLOWDOWN_LIMIT * rates[-1]:
            yield f"the time to clean {ending} grew faster than the corpus"
    print()


def write_table(path, text):
    start, row, end = TABLES[path.suffix[1:]]
    sides = [(text / f"train.{lang}").open(encoding="utf-8") for lang in ("de", "en")]
    with sides[0], sides[1], path.open("w", encoding="utf-8") as file:
        file.write(start)
        for pair in zip(*sides, strict=True):
            file.write(row.format(*(escape(line.rstrip()) for line in pair)))
        file.write(end)


def cpu_seconds():
    """Of the commands that have ended, with their workers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train_and_translate(folder, pairs, updates, lines):
    print("\n| Work | Time | Most memory in each quarter of that time, without mapped files |")
    print("| --- | --- | --- |")
    model, sources = folder / "run", folder / "input"
    flags = [*MODEL, "--max-update", updates, "--log-interval", 1, "--save-dir", model]
    command = [*PIPETRAIN, "train", folder / f"prepared-{pairs}", *flags, "--disable-validation"]
    yield from flat(f"{updates:,} updates", run(command))

    with (folder / f"text-{pairs}/train.de").open("rb") as text:
        sources.write_bytes(b"".join(itertools.islice(itertools.cycle(text), lines)))
    flags = ["--input", sources, "--output", folder / "output", "--beam", 2, "--max-len-b", 5]
    yield from flat(f"{lines:,} lines", run([*PIPETRAIN, "translate", "--path", model, *flags]))
    if (folder / "output").read_bytes().count(b"\n") != lines:
        yield "translate did not write one line for each"


def flat(work, done):
    cuts = [len(done.own) * quarter // 4 for quarter in range(5)]
    peaks = [max(done.own[start:end]) for start, end in itertools.pairwise(cuts)]
    listed = ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)
    print(f"| {work} | {done.seconds:.0f} s | {listed} MB |", flush=True)
    if peaks[-1] > GROWTH_LIMIT * peaks[1]:
        yield f"memory grew over {work}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, nargs="+", default=[160_000, 1_600_000])
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--only", choices=["tables", "text"])
    args = parser.parse_args()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        folder, sizes, missed = Path(name), sorted(args.pairs), []
        for pairs in sizes:
            write_text(folder / f"text-{pairs}", pairs)
        if args.only != "text":
            missed += clean_tables(folder, sizes)
        if args.only != "tables":
            missed += prepare_and_start(folder, sizes)
            missed += train_and_translate(folder, sizes[-1], args.updates, args.lines)
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
