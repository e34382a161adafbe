"""BLEU for the same sentences one to a line, several to a line, and with markup in them.

    python benchmarks/real_text.py MODEL test.de test.en -s de -t en [--lines 1000]

Every score compares groups of five sentences with their references, so the scores are comparable.
"""

import argparse
import random
from pathlib import Path

from sacrebleu import corpus_bleu

from pipetrain import Translator

GROUP = 5
MARKUP = ["https://example.org/a?b=1", "anna@example.org", "{name}", "%s", "🙂"]


def grouped(lines):
    return [" ".join(lines[first : first + GROUP]) for first in range(0, len(lines), GROUP)]


def with_markup(line, rng):
    """Put tags around one word, and one other piece of markup before another."""
    words = line.split()
    bold = rng.randrange(len(words))
    words[bold] = f"<b>{words[bold]}</b>"
    words.insert(rng.randrange(len(words)), rng.choice(MARKUP))
    return " ".join(words)


def without_markup(line):
    for markup in ["<b>", "</b>", *MARKUP]:
        line = line.replace(markup, "")
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("model", "sources", "references"):
        parser.add_argument(name)
    parser.add_argument("-s", "--source-lang")
    parser.add_argument("-t", "--target-lang")
    parser.add_argument("--lines", type=int, help="use only the first so many")
    args = parser.parse_args()
    sources, references = (
        Path(name).read_text("utf-8").splitlines()[: args.lines]
        for name in (args.sources, args.references)
    )
    langs, rng = (
        {"source_lang": args.source_lang, "target_lang": args.target_lang},
        random.Random(1),
    )

    def report(name, hypotheses):
        print(f"{corpus_bleu(hypotheses, [grouped(references)]).score:6.2f}  {name}", flush=True)

    with Translator(args.model, split_sentences=False, **langs) as model:
        report("one to a line, --split-sentences false", grouped(model.translate(sources)))
        report("five to a line, --split-sentences false", model.translate(grouped(sources)))
    with Translator(args.model, **langs) as model:
        report("one to a line", grouped(model.translate(sources)))
        report("five to a line", model.translate(grouped(sources)))
        marked = model.translate([with_markup(line, rng) for line in sources])
        report("with markup, taken out for scoring", grouped(list(map(without_markup, marked))))


if __name__ == "__main__":
    main()
