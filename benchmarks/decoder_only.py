"""Fine-tuning and decoding of SmolLM2-135M-Instruct beside transformers, in turns.

    python benchmarks/decoder_only.py TEXT [--model FOLDER]
    python benchmarks/decoder_only.py --made-up qwen3-1.7b --device cuda --updates 12

TEXT has Multi30k's train.de and train.en, plain or .gz. The corpus is sorted by length and cut
into batches of 32. Both tools train on the same few of those in the same order, and the first is
not timed. Both translate the same random sentences, greedily and with at most 48 tokens.

The published model rambles on after its translation, so give --model a fine-tuned export. A
made-up model needs no network and no text. It never ends a sentence, so it takes all 48 steps.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import made_up_models
import measure
from measure import PIPETRAIN, Spread
from transformers import AutoTokenizer

from pipetrain.data.text import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = [sys.executable, Path(__file__).parent / "peer/decoder_loop.py"]
LANGUAGES = "de", "en"
LEAST = 2.5


def read_pairs(text: Path) -> list[tuple[str, str]]:
    sides = [read_lines(next(text.glob(f"train.{lang}*"))) for lang in LANGUAGES]
    return list(zip(*sides, strict=True))


def write_sample(pairs: list[tuple[str, str]], folder: Path, args: argparse.Namespace) -> None:
    """Write batches from evenly spaced places among the lengths, and random test sentences."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    sides = (tokenizer(list(side))["input_ids"] for side in zip(*pairs, strict=True))
    sizes = [tuple(map(len, ids)) for ids in zip(*sides, strict=True)]
    order = sorted(range(len(pairs)), key=sizes.__getitem__)
    starts = [int((n + 0.5) * len(order) / args.updates) for n in range(args.updates)]
    splits = {
        "train": [line for start in starts for line in order[start : start + args.batch]],
        "test": random.Random(1).sample(order, args.sentences),
    }
    for split, lines in splits.items():
        for side, lang in enumerate(LANGUAGES):
            text = "".join(f"{pairs[line][side]}\n" for line in lines)
            (folder / f"{split}.{lang}").write_text(text, "utf-8")


def one_turn(work: str, folder: Path, bf16: bool, args: argparse.Namespace) -> tuple[float, float]:
    """Return the speed of transformers and that of pipetrain."""
    model = args.model if Path(args.model).exists() else f"hf://{args.model}"
    flags = [folder, "-s", "de", "-t", "en", "--batch-size", args.batch, f"--bf16={bf16}".lower()]
    flags += ["--cpu"] if args.device == "cpu" else ["--pipeline-devices", 0]
    flags += args.split.split()
    peer = [*PEER, work, args.model, folder, "--device", args.device, "--batch", args.batch]
    peer += ["--bf16"] * bf16
    if work == "train":
        flags += ["--finetune-from-model", model, "--optimizer", "adam", "--lr", 1e-4]
        run = measure.train(
            *measure.PLAIN_FINETUNING, *flags, "--clip-norm", 1, updates=args.updates
        )
        speed = run.wps()
        peer += ["--order", *(round(row["wpb"]) for row in run.rows)]
    else:
        flags += ["--path", model, "--beam", args.beam, "--max-len-a", 0]
        command = [*PIPETRAIN, "evaluate", *flags, "--max-len-b", args.max_length, "--json"]
        speed = _first_object(command)["sentences_per_second"]
        peer += ["--beam", args.beam, "--max-length", args.max_length]
    return _first_object(peer)["speed"], speed


def _first_object(command: list) -> dict:
    return json.loads(measure.run(command).output.splitlines()[0])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--made-up", choices=made_up_models.DECODER_SHAPES, help="instead of TEXT")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    works, precisions = ["train", "translate"], ["fp32", "bf16"]
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--split", default="", help="pipetrain's --pipeline-* flags, as one word")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--sentences", type=int, default=128)
    parser.add_argument("--beam", type=int, default=1)
    parser.add_argument("--max-length", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if bool(args.text) == bool(args.made_up):
        parser.error("give either TEXT or --made-up")
    if args.updates < 2:
        parser.error("--updates must be at least 2, since the first is not timed")
    return args


def main() -> None:
    args, missed = parse_arguments(), []
    print(measure.machine(), end="\n\n")
    print("| Work | Precision | transformers | pipetrain | Ratio |" + "\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        if args.made_up:
            args.model = str(made_up_models.save_decoder(Path(name, "model"), args.made_up))
        (folder := Path(name, "text")).mkdir()
        pairs = made_up_models.chat_pairs(29_000) if args.made_up else read_pairs(args.text)
        write_sample(pairs, folder, args)
        for work in args.works:
            for precision in args.precisions:
                bf16 = precision == "bf16"
                turns = [one_turn(work, folder, bf16, args) for _ in range(args.repeats)]
                peer, speed = map(Spread.of, zip(*turns, strict=True))
                ratio = Spread.of(b / a for a, b in turns)
                print(
                    f"| {work} | {precision} | {peer:.1f} | {speed:.1f} | {ratio:.2f} |", flush=True
                )
                if ratio.median < LEAST:
                    missed.append(f"{work} in {precision}")
    if missed:
        sys.exit(f"too slow: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
