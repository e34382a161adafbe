"""Beam search beside CTranslate2 on an export of the same model, from raw text to raw text.

    python benchmarks/versus_ctranslate2.py --path RUN --input test.de --references test.en
    python benchmarks/versus_ctranslate2.py --path hf://google-t5/t5-small --input test.en \\
        --references test.de -s en -t de --lines 200

Loading is not timed, nor is a first call on a few lines. CTranslate2 runs both with its threads on
one batch and with a batch for each thread, at each of --batch-sizes, and its fastest way counts in
each turn.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import measure
import sacrebleu
from measure import PIPETRAIN, Spread
from peer.converted import open_ctranslate2

from pipetrain import Translator
from pipetrain.data.text import read_lines
from pipetrain.loading.models import open_model

BEAM, WARM_UP_LINES = 5, 64
PRECISIONS = {
    "fp32": ("float32", {}),
    "int8": ("int8", {"quantize": "int8"}),
    "bf16": ("int8", {"bf16": True}),
}
"""CTranslate2's type, and the options of pipetrain that are compared with it."""


def timed(translate: Callable[[list[str]], list[str]], lines: list[str]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    found = translate(lines)
    return len(lines) / (time.perf_counter() - start), found


def compare(precision: str, args: argparse.Namespace, folder: Path) -> None:
    lines, cores = list(islice(read_lines(args.input), args.lines)), len(os.sched_getaffinity(0))
    tokenizer, options = open_model(args.path, with_weights=False).tokenizer, {"beam": BEAM}
    if args.source_lang:
        options |= {"source_lang": args.source_lang, "target_lang": args.target_lang}
        tokenizer = tokenizer.with_languages(args.source_lang, args.target_lang)
    their_type, our_options = PRECISIONS[precision]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--format", "ctranslate2", "--quantization", their_type]
    measure.run([*PIPETRAIN, "export", "--path", args.path, *flags, "--output", folder])
    peers = [
        open_ctranslate2(folder, tokenizer, batch, intra_threads=n, inter_threads=cores // n)
        for batch in args.batch_sizes
        for n in {1, cores}
    ]
    prefixed, theirs, ours = [tokenizer.source_prefix + line for line in lines], [], []
    with Translator(args.path, cpu=True, **our_options, **options) as translator:
        for peer in peers:
            peer(prefixed[:WARM_UP_LINES])
        translator.translate(lines[:WARM_UP_LINES])
        for _ in range(args.repeats):
            speed, expected = max(timed(peer, prefixed) for peer in peers)
            theirs.append(speed)
            speed, found = timed(translator.translate, lines)
            ours.append(speed)
    same = sum(a.split() == b.split() for a, b in zip(found, expected, strict=True))
    ratio = Spread.of(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"| {their_type}: {Spread.of(theirs):.1f} | {precision}: {Spread.of(ours):.1f} "
        f"| {ratio:.2f} | {same:,} of {len(lines):,} "
        f"| {bleu(expected, args.references)} | {bleu(found, args.references)} |",
        flush=True,
    )


def bleu(translations: list[str], path: Path | None) -> str:
    if path is None:
        return ""
    references = list(islice(read_lines(path), len(translations)))
    return f"{sacrebleu.corpus_bleu(translations, [references]).score:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--path", required=True, metavar="MODEL", help="it must have a tokeniser")
    parser.add_argument("--input", required=True, type=Path, help="raw text")
    parser.add_argument("--references", type=Path, help="its translations, for BLEU")
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("-s", "--source-lang")
    parser.add_argument("-t", "--target-lang")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["fp32", "int8"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32], help="CTranslate2's")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(measure.machine(), end="\n\n")
    print("| CTranslate2, sentences/s | pipetrain | Ratio | Same translations | Its BLEU | Ours |")
    print("| --- | --- | --- | --- | --- | --- |")
    for precision in args.precisions:
        with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
            compare(precision, args, Path(folder, "export"))


if __name__ == "__main__":
    main()
