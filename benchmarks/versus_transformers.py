"""Fine-tuning and beam search of t5-small beside transformers, in turns.

    python benchmarks/versus_transformers.py TEXT

TEXT has Multi30k's train.en and train.de, plain or .gz. The whole corpus is sorted by length and
cut into batches of 64, and both tools train on the same few of those. The first is not timed.
With --long, a source is instead a run of sentences of up to 512 tokens, its target is the first
four of their translations, and a batch has 8 pairs.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import measure
from measure import PIPETRAIN, Spread
from transformers import AutoTokenizer

from pipetrain.data.text import read_lines

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "
PEER = [sys.executable, Path(__file__).parent / "peer/transformers_loop.py"]
LEAST = {"train": 1.6, "translate": 2.0}
LEAST_WHEN_LONG = 1.4
LONG_SOURCE, LONG_BATCH, BATCH = 512, 8, 64


def write_sample(text: Path, folder: Path, updates: int, sentences: int) -> None:
    sides = [list(read_lines(next(text.glob(f"train.{lang}*")))) for lang in ("en", "de")]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = list(zip(*(map(len, tokenizer(side)["input_ids"]) for side in sides), strict=True))
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    starts = [int((n + 0.5) * len(order) / updates) for n in range(updates)]
    splits = {
        "train": [line for start in starts for line in order[start : start + BATCH]],
        "test": random.Random(1).sample(order, sentences),
    }
    for split, lines in splits.items():
        for lang, side in zip(("en", "de"), sides, strict=True):
            (folder / f"{split}.{lang}").write_text("".join(f"{side[n]}\n" for n in lines), "utf-8")


def write_long_sample(text: Path, folder: Path, updates: int) -> None:
    sides = [read_lines(next(text.glob(f"train.{lang}*"))) for lang in ("en", "de")]
    tokenizer, lines, pairs = AutoTokenizer.from_pretrained(MODEL), zip(*sides, strict=True), []
    for _ in range(updates * LONG_BATCH):
        words, targets = [], []
        while len(tokenizer.encode(PREFIX + " ".join(words))) < LONG_SOURCE:
            source, target = next(lines)
            words, targets = [*words, *source.split()], [*targets, target]
        while len(tokenizer.encode(PREFIX + " ".join(words))) > LONG_SOURCE:
            words.pop()
        pairs.append((" ".join(words), " ".join(targets[:4])))
    for lang, side in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"train.{lang}").write_text("".join(f"{line}\n" for line in side), "utf-8")


def ours(work: str, folder: Path, precision: str, args: argparse.Namespace) -> float:
    flags = [folder, "-s", "en", "-t", "de", "--cpu", *["--bf16"] * (precision == "bf16")]
    if work == "train":
        flags = [*measure.PLAIN_FINETUNING, *flags]
        flags += [
            "--finetune-from-model",
            f"hf://{MODEL}",
            "--batch-size",
            args.batch,
            "--clip-norm",
            1,
        ]
        return measure.train(*flags, "--lr", 1e-4, *args.split.split(), updates=args.updates).wps()
    flags += ["--path", f"hf://{MODEL}", "--beam", 4, "--max-len-b", 100, "--batch-size", 32]
    printed = measure.run([*PIPETRAIN, "evaluate", *flags, "--json"]).output
    return json.loads(printed.splitlines()[0])["sentences_per_second"]


def theirs(work: str, folder: Path, precision: str, batch: int) -> float:
    printed = measure.run([*PEER, work, MODEL, folder, PREFIX, precision, batch]).output
    return json.loads(printed.splitlines()[0])["speed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--works", nargs="+", choices=LEAST, default=list(LEAST))
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    parser.add_argument("--split", default="", help="pipetrain's --pipeline-* flags, as one word")
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--sentences", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="fine-tune on 512-token sources")
    args = parser.parse_args()
    args.batch = LONG_BATCH if args.long else BATCH
    least = {"train": LEAST_WHEN_LONG} if args.long else {work: LEAST[work] for work in args.works}

    print(measure.machine(), end="\n\n")
    print("| Work | Precision | transformers | pipetrain | Ratio |" + "\n" + "| --- " * 5 + "|")
    missed = []
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        folder = Path(name)
        if args.long:
            write_long_sample(args.text, folder, args.updates)
        else:
            write_sample(args.text, folder, args.updates, args.sentences)
        for work in least:
            for precision in args.precisions:
                turns = [
                    (
                        theirs(work, folder, precision, args.batch),
                        ours(work, folder, precision, args),
                    )
                    for _ in range(args.repeats)
                ]
                peer, speed = map(Spread.of, zip(*turns, strict=True))
                ratio = Spread.of(b / a for a, b in turns)
                print(
                    f"| {work} | {precision} | {peer:.1f} | {speed:.1f} | {ratio:.2f} |", flush=True
                )
                if ratio.median < least[work]:
                    missed.append(f"{work} in {precision}")
    if missed:
        sys.exit(f"too slow: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
