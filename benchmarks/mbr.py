"""The BLEU, chrF and speed of minimum Bayes risk decoding, beside beam search."""

import argparse
import time
from pathlib import Path

from measure import machine
from sacrebleu import corpus_bleu, corpus_chrf

from pipetrain import Translator
from pipetrain.inference import sampling


def measure(model: str, sources: list[str], references: list[str], **decoding: object) -> str:
    """Return a table's cells for one way of decoding. Loading the model is not timed."""
    with Translator(model, **decoding) as translator:
        translator.translate(sources[:2])
        started = time.perf_counter()
        hypotheses = translator.translate(sources)
        speed = len(sources) / (time.perf_counter() - started)
    bleu, chrf = (metric(hypotheses, [references]).score for metric in (corpus_bleu, corpus_chrf))
    return f"{bleu:.2f} | {chrf:.2f} | {speed:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="whatever --path takes")
    parser.add_argument("sources", type=Path)
    parser.add_argument("references", type=Path)
    parser.add_argument("--lines", type=int, help="take only the first so many")
    parser.add_argument("--beams", type=int, nargs="*", default=[1, 5])
    parser.add_argument("--samples", type=int, nargs="*", default=[8, 32, 128])
    parser.add_argument(
        "--epsilons",
        type=float,
        nargs="+",
        default=[sampling.MBR_EPSILON],
        help="other cut-offs to try; 0 draws among all tokens",
    )
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    files = args.sources, args.references
    text = [path.read_text(encoding="utf-8").splitlines()[: args.lines] for path in files]
    print(machine())
    print("| Search | BLEU | chrF | Sentences/s |\n| --- | --- | --- | --- |")
    for beam in args.beams:
        print(f"| `--beam {beam}` | {measure(args.model, *text, beam=beam)} |", flush=True)
    for epsilon in args.epsilons:
        sampling.MBR_EPSILON = epsilon
        for count in args.samples:
            cells = measure(args.model, *text, mbr=count, seed=args.seed)
            print(f"| `--mbr {count}`, epsilon {epsilon} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
