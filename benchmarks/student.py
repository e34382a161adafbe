"""A student's speed and BLEU beside its teacher's, from raw text to raw text.

    python benchmarks/student.py --teacher RUN --student RUN --input valid.en --references valid.de

The two take turns, with the same beam. Loading is not timed, nor is a first call on a few lines.
"""

import argparse
from itertools import islice
from pathlib import Path

import measure
from measure import Spread
from versus_ctranslate2 import WARM_UP_LINES, bleu, timed

from pipetrain import Translator
from pipetrain.data.text import read_lines


def compare(quantize: str, args: argparse.Namespace) -> None:
    lines, speeds = list(islice(read_lines(args.input), args.lines)), []
    options = {"cpu": True, "beam": args.beam, "quantize": quantize}
    with Translator(args.teacher, **options) as large, Translator(args.student, **options) as small:
        for model in large, small:
            model.translate(lines[:WARM_UP_LINES])
        for _ in range(args.repeats):
            turn = [timed(model.translate, lines) for model in (large, small)]
            speeds.append([speed for speed, _ in turn])
    columns = [f"{Spread.of(side):.1f}" for side in zip(*speeds, strict=True)]
    columns.append(f"{Spread.of(student / teacher for teacher, student in speeds):.1f}")
    columns += [bleu(translations, args.references) for _, translations in turn]
    print(f"| {quantize} | {' | '.join(columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--teacher", required=True, metavar="MODEL")
    parser.add_argument("--student", required=True, metavar="MODEL")
    parser.add_argument("--input", required=True, type=Path, help="raw text")
    parser.add_argument("--references", type=Path, help="its translations, for BLEU")
    parser.add_argument("--lines", type=int, help="use only the first so many")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(measure.machine(), end="\n\n")
    print("| --quantize | Teacher, sentences/s | Student | Ratio | Teacher's BLEU | Student's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for quantize in ("none", "int8"):
        compare(quantize, args)


if __name__ == "__main__":
    main()
