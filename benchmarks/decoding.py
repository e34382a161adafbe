"""Beam search beside fairseq's, on one fairseq checkpoint and the test split, in turns.

    python benchmarks/decoding.py DATA --workdir FOLDER --path MODEL.pt
    python benchmarks/decoding.py DATA --workdir FOLDER --untrained iwslt

An untrained model never ends a sentence, so every hypothesis runs to the length limit. Each tool
gives its own speed: fairseq's covers the search alone, pipetrain's also batching and making text.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import cases
import measure
from measure import PIPETRAIN, Spread


def untrained(data: Path, args: argparse.Namespace) -> Path:
    """After one update, whose rate is 0."""
    flags = [data, *cases.FLAGS[args.untrained], *cases.device_flags(args), "--batch-size", 1]
    flags += ["--max-update", 1, "--no-save-optimizer-state", "--save-dir", data]
    cases.train_peer(cases.fairseq(args, "train"), flags, args)
    return data / "checkpoint_last.pt"


def hypotheses(output: str) -> list[str]:
    found = re.findall(r"^H-(\d+)\t.*\t(.*)$", output, re.MULTILINE)
    return [text for _, text in sorted(found, key=lambda pair: int(pair[0]))]


def compare(data: Path, args: argparse.Namespace) -> None:
    # fairseq's --max-len-a depends on the rest of the batch, so the limit here is a constant.
    flags = [data, "--path", args.path or untrained(data, args), *cases.device_flags(args)]
    flags += ["--beam", 5, "--batch-size", 128, "--max-len-a", 0, "--max-len-b", args.max_len]
    theirs, ours = [], []
    for _ in range(args.repeats):
        printed = measure.run([*cases.fairseq(args, "generate"), *flags], args.cores).output
        theirs.append(float(re.findall(r"([\d.]+) sentences/s", printed)[-1]))
        scores = measure.run([*PIPETRAIN, "evaluate", *flags, "--json"], args.cores).output
        ours.append(json.loads(scores.splitlines()[0])["sentences_per_second"])

    generated = measure.run([*PIPETRAIN, "generate", *flags], args.cores).output
    pairs = list(zip(hypotheses(printed), hypotheses(generated), strict=True))
    same = sum(a == b for a, b in pairs)

    ratio = Spread.of(a / b for a, b in zip(ours, theirs, strict=True))
    print("| fairseq, sentences/s | pipetrain | Ratio | Same translations |")
    print("| --- | --- | --- | --- |")
    print(
        f"| {Spread.of(theirs):.1f} | {Spread.of(ours):.1f} | {ratio:.2f} "
        f"| {same:,} of {len(pairs):,} |"
    )
    if same < len(pairs):
        sys.exit("the translations differ")


def main() -> None:
    parser = cases.common_parser(__doc__)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--path", type=Path, metavar="MODEL.pt")
    model.add_argument("--untrained", choices=["iwslt", "small"])
    parser.add_argument("--max-len", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(measure.machine(), end="\n\n")
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        # Only the files that fairseq knows, so that both tools read and write bare tokens.
        for pattern in ("dict.*.txt", "*.bin", "*.idx"):
            for path in args.data.resolve().glob(pattern):
                Path(name, path.name).symlink_to(path)
        compare(Path(name), args)


if __name__ == "__main__":
    main()
