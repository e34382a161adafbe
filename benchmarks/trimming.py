"""What --trim-vocabulary does to training's speed, to translations, and to a plan's memory.

    python benchmarks/trimming.py speed TEXT [--model MODEL] [--rounds 3]
    python benchmarks/trimming.py translations TEXT [--model MODEL]
    python benchmarks/trimming.py memory

TEXT has train and valid text in .en and .de. `memory` plans a made-up model of NLLB 600M's shape.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from made_up_models import save_nllb_600m_outline
from measure import PIPETRAIN, Spread, machine, run, train
from sacrebleu import corpus_bleu

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.loading.models import open_model

LANGS = ["--cpu", "-s", "en", "-t", "de"]
TRIM = "--trim-vocabulary"
USED_WORDS = 23_793  # With the characters and the special tokens, 32,000 entries.


def measure_speed(args: argparse.Namespace, _: Path) -> None:
    """Train with the default recipe in fp32. The whole model and the trimmed one take turns."""
    flags = [args.text, *LANGS, "--finetune-from-model", args.model, "--bf16=false"]
    pairs = [
        [
            train(*flags, *more, updates=args.updates, cores=args.cores).wps()
            for more in ([], [TRIM])
        ]
        for _ in range(args.rounds)
    ]
    print(f"whole: {Spread.of(whole for whole, _ in pairs):.0f} target tokens a second")
    print(f"trimmed: {Spread.of(trimmed for _, trimmed in pairs):.0f}")
    print(f"ratio: {Spread.of(trimmed / whole for whole, trimmed in pairs):.2f}")


def compare_translations(args: argparse.Namespace, folder: Path) -> None:
    """Translate the validation set with the model, and with a copy that is only trimmed."""
    untrained = ["--lr", 0, "--max-update", 1, "--disable-validation", "--add-tokens", "none"]
    start = ["--finetune-from-model", args.model, TRIM, "--save-dir", folder]
    run([*PIPETRAIN, "train", args.text, *LANGS, *start, *untrained], args.cores)
    outputs = []
    for name, model in ("whole", args.model), ("trimmed", folder):
        files = ["--input", args.text / "valid.en", "--output", folder / name]
        run([*PIPETRAIN, "translate", "--path", model, *LANGS, *files], args.cores)
        outputs.append(read_lines(folder / name))
    report_differences(args.text, args.model, folder, *outputs)


def report_differences(
    text: Path, model: str, trimmed_model: Path, whole: list[str], trimmed: list[str]
) -> None:
    before, after = (
        open_model(name, with_weights=False).tokenizer.with_languages("en", "de")
        for name in (model, trimmed_model)
    )
    references, sources = read_lines(text / "valid.de"), read_lines(text / "valid.en")
    for name, tokenizer, lines in ("whole", before, whole), ("trimmed", after, trimmed):
        bleu = corpus_bleu(lines, [references]).score
        print(f"{name}: {tokenizer.vocabulary.target.size:,} entries, BLEU {bleu:.2f}")
    causes = list(find_causes(before, after, sources, whole))
    same = Counter(c for c, one, other in zip(causes, whole, trimmed, strict=True) if one == other)
    print(f"the same: {same.total():,} of {len(whole):,} lines, {same.total() / len(whole):.1%}")
    for cause, count in Counter(causes).most_common():
        print(f"  {same[cause]:,} of the {count:,} with a dropped subword in {cause}")


def find_causes(before: Tokenizer, after: Tokenizer, sources: list[str], outputs: list[str]):
    """Yield where each line has a dropped subword: in its source, or the whole model's output."""
    kept = set(after.token_lists()[0])
    dropped = {index for index, token in enumerate(before.token_lists()[0]) if token not in kept}
    for source, output in zip(sources, outputs, strict=True):
        sides = {"source": before.encode_source(source), "output": before.encode_target(output)}
        places = [name for name, ids in sides.items() if dropped.intersection(ids.tolist())]
        yield " and ".join(places) or "neither"


def plan_memory(_: argparse.Namespace, folder: Path) -> None:
    """Print the rows of `plan` that have the memory, for a corpus that uses 32,000 entries."""
    words = save_nllb_600m_outline(folder / "model")[:USED_WORDS]
    lines = "".join(f"{' '.join(words[at : at + 20])}\n" for at in range(0, len(words), 20))
    for lang in ("en", "de"):
        (folder / f"train.{lang}").write_text(lines)
    plan = [*PIPETRAIN, "plan", folder, *LANGS, "--finetune-from-model", folder / "model"]
    plan += ["--bf16=false", "--batch-size", 8, "--pipeline-memory-cap", 64]
    for more in [], [TRIM]:
        output = run([*plan, *more]).output
        print(*re.findall(r"^.*(?:trimming the|peak memory|iB .*iB).*$", output, re.M), sep="\n")


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def main() -> None:
    parts = {"speed": measure_speed, "translations": compare_translations, "memory": plan_memory}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--model", default="hf://google-t5/t5-small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=16)
    parser.add_argument("--cores", type=int)
    args = parser.parse_args()
    if args.part != "memory" and not args.text:
        parser.error(f"{args.part} needs TEXT")
    print(machine())
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
