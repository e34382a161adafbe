"""How many planted faults `prepare --filter-model` removes.

Of 600 good pairs, 100 get another pair's target, and 100 get their own source as the target.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from measure import PIPETRAIN, machine, run

from pipetrain.data.opening import open_corpus
from pipetrain.schema import DataConfig

PAIRS, FAULTS = 600, 100

Pair = tuple[str, str]


def plant(pairs: list[Pair], seed: int) -> dict[Pair, str]:
    """Return the pairs with the faults in them, each with its kind."""
    rows = random.Random(seed).sample(range(len(pairs)), 2 * FAULTS)
    misaligned, copied = rows[:FAULTS], rows[FAULTS:]
    planted = [(pair, "good") for pair in pairs]
    for row, other in zip(misaligned, misaligned[1:] + misaligned[:1], strict=True):
        planted[row] = (pairs[row][0], pairs[other][1]), "misaligned"
    for row in copied:
        planted[row] = (pairs[row][0], pairs[row][0]), "copied"
    return dict(planted)


def kept_pairs(pairs: list[Pair], args: argparse.Namespace) -> list[Pair]:
    """Prepare the pairs as whole words, and read back those that are left."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        for lang, lines in zip((args.source, args.target), zip(*pairs, strict=True), strict=True):
            Path(folder, f"train.{lang}").write_text("\n".join(lines) + "\n", encoding="utf-8")
        command = [*PIPETRAIN, "prepare", "-s", args.source, "-t", args.target, "--bpe", "none"]
        command += ["--trainpref", f"{folder}/train", "--destdir", f"{folder}/prepared"]
        run([*command, "--filter-model", args.model, "--keep", args.keep])
        corpus = open_corpus(DataConfig(path=f"{folder}/prepared"), ["train"])
        tokenizer, train = corpus.tokenizer, corpus.splits["train"]
        return [
            (tokenizer.decode_source(train.source[row]), tokenizer.decode(train.target[row]))
            for row in range(len(train))
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="whatever --filter-model takes")
    parser.add_argument("prefix", help="good pairs in PREFIX.LANG, which the model has not learned")
    parser.add_argument("-s", "--source", required=True)
    parser.add_argument("-t", "--target", required=True)
    parser.add_argument("--keep", type=float, default=0.66)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    files = [Path(f"{args.prefix}.{lang}") for lang in (args.source, args.target)]
    sides = [file.read_text(encoding="utf-8").splitlines()[:PAIRS] for file in files]
    pairs = [(" ".join(s.split()), " ".join(t.split())) for s, t in zip(*sides, strict=True)]
    print(machine())
    for seed in args.seeds:
        kinds = plant(pairs, seed)
        total = Counter(kinds.values())
        kept = Counter(kinds[pair] for pair in kept_pairs(list(kinds), args))
        removed = [f"{total[kind] - kept[kind]} of {total[kind]} {kind}" for kind in sorted(total)]
        print(f"seed {seed}: removed {', '.join(removed)}", flush=True)


if __name__ == "__main__":
    main()
