"""Training speed on one GPU in bf16, in turns with a baseline. It fails if a target is missed.

    python benchmarks/gpu_speed.py DATA [--only iwslt t5 chunks]

DATA is a prepared corpus, for IWSLT's model. T5 has t5-small's shape and random weights, and trains
on made-up pairs in batches of like length.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cases
import measure
from measure import Spread

_ONE_GPU = ["--bf16", "--pipeline-devices", 0]
_T5_TOKENS_A_PAIR = 64  # So that --max-tokens 4096 gives batches of 64 pairs.

Speeds = tuple[Callable[[], float], Callable[[], float]]
"""Functions that measure target tokens a second: the baseline's, and then the other's."""


def _iwslt_flags(args: argparse.Namespace) -> list:
    flags = [args.data, *cases.FLAGS["iwslt"], *_ONE_GPU]
    flags[flags.index("--max-tokens") + 1] = args.max_tokens
    return flags


def _iwslt_speed(args: argparse.Namespace, chunks: int) -> float:
    flags = [*_iwslt_flags(args), "--pipeline-chunks", chunks]
    return measure.train(*flags, updates=args.updates).wps()


def iwslt(args: argparse.Namespace, folder: Path) -> Speeds:
    peer = [sys.executable, cases.PEER / "plain.py"]
    flags = [*_iwslt_flags(args), "--max-update", args.updates]
    return lambda: cases.train_peer(peer, flags, args).wps(), lambda: _iwslt_speed(args, 1)


def chunks(args: argparse.Namespace, folder: Path) -> Speeds:
    return lambda: _iwslt_speed(args, 1), lambda: _iwslt_speed(args, 4)


def t5(args: argparse.Namespace, folder: Path) -> Speeds:
    from made_up_models import LETTERS, save_t5  # Importing transformers takes seconds.

    model, batch = save_t5(folder / "model"), max(1, args.max_tokens // _T5_TOKENS_A_PAIR)
    rng = random.Random(1)
    lengths = sorted(4 + int(rng.gammavariate(3, 6)) for _ in range(batch * args.updates))
    for lang in ("en", "de"):
        lines = (" ".join(rng.choices(LETTERS, k=length)) for length in lengths)
        (folder / f"train.{lang}").write_text("".join(f"{line}\n" for line in lines))

    peer = [sys.executable, cases.PEER / "transformers_loop.py", "train", model, folder]
    peer += ["", "bf16", batch, "cuda"]
    flags = [folder, "-s", "en", "-t", "de", *measure.PLAIN_FINETUNING, *_ONE_GPU]
    flags += ["--finetune-from-model", model, "--batch-size", batch, "--clip-norm", 1, "--lr", 1e-4]
    return (
        lambda: json.loads(measure.run(peer).output.splitlines()[0])["speed"],
        lambda: measure.train(*flags, updates=args.updates).wps(),
    )


COMPARISONS = {  # What is compared, and the least ratio of speeds.
    "iwslt": (iwslt, "IWSLT beside nn.Transformer", 2.0),
    "t5": (t5, "T5 fine-tuning beside transformers", 2.0),
    "chunks": (chunks, "IWSLT in four chunks beside one", 0.75),
}


def compare(name: str, args: argparse.Namespace) -> bool:
    """Print a row, and return whether its target is met."""
    prepare, title, least = COMPARISONS[name]
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        baseline, other = prepare(args, Path(folder))
        turns = [(baseline(), other()) for _ in range(args.repeats)]
    speeds = " | ".join(f"{Spread.of(side):,.0f}" for side in zip(*turns, strict=True))
    ratio = Spread.of(other / baseline for baseline, other in turns)
    print(f"| {title} | {speeds} | {ratio:.2f} | {least:g} |", flush=True)
    return ratio.median >= least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--max-tokens", type=int, default=4096, help="the size of a batch")
    parser.add_argument("--updates", type=int, default=100, help="in a run; the first is not timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(cores=None)
    args = parser.parse_args()

    print(measure.machine(), end="\n\n")
    print("| Work | Baseline, target tokens/s | Other | Ratio | At least |\n" + "| --- " * 5 + "|")
    if missed := [name for name in args.only if not compare(name, args)]:
        sys.exit(f"too slow: {', '.join(missed)}")


if __name__ == "__main__":
    main()
