"""What saving and BLEU add to a process's memory, and a large model under a limit.

    python benchmarks/memory.py saving DATA
    python benchmarks/memory.py large DATA
    python benchmarks/memory.py pretrained TEXT

DATA is any prepared corpus with a validation set, and TEXT a folder of English and German text for
bart-large-cnn. A peak is a process's own resident memory. After
two updates a model never ends a sentence, so every hypothesis runs to the length limit.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import measure
from measure import PIPETRAIN

MOST_GROWTH = 0.15
MOST_SHARE = 0.4
BART = "facebook/bart-large-cnn"
BACKENDS = ["native", "rpc"]

COMMON = [
    *("--cpu", "--share-decoder-input-output-embed", "--dropout", 0.3),
    *("--optimizer", "adam", "--lr", 1e-4),
]
IWSLT = [*COMMON, "--arch", "transformer_iwslt_de_en", "--max-tokens", 4096, "--max-update", 2]
LARGE = [
    *(*COMMON, "--arch", "transformer_vaswani_wmt_en_de_big", "--max-tokens", 256),
    *("--encoder-layers", 14, "--decoder-layers", 14, "--pipeline-chunks", 4),
]
FOUR_LANES = ["--pipeline-devices", "0,1,2,3"]
BARE = ["--no-save", "--disable-validation"]


def train(*flags: object, limit: int | None = None) -> measure.Run:
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        return measure.run([*PIPETRAIN, "train", "--save-dir", folder, *flags], limit=limit)


def saving(args: argparse.Namespace) -> list[str]:
    print("| Backend | Largest process, MiB | With saving and BLEU | Growth | All processes |")
    print("| --- | --- | --- | --- | --- |")
    missed = []
    for name in args.backends:
        flags = [args.data, *IWSLT, *FOUR_LANES, "--pipeline-balance", "4,5,3,4"]
        flags += ["--pipeline-backend", name]
        bare = train(*flags, *BARE)
        full = train(*flags, "--eval-bleu", "--max-len-b", args.max_len)
        growth = max(full.peaks) / max(bare.peaks) - 1
        each = zip(bare.peaks, full.peaks, strict=True)
        print(
            f"| {name} | {max(bare.peaks) >> 20} | {max(full.peaks) >> 20} | {growth:+.1%} "
            f"| {', '.join(f'{a >> 20} to {b >> 20}' for a, b in each)} |",
            flush=True,
        )
        missed += [f"{name} grows by {growth:.0%}"] * (growth > MOST_GROWTH)
    return missed


def large(args: argparse.Namespace) -> list[str]:
    """The system refuses each process any memory past half of the unsplit run's peak."""
    flags = [args.data, *LARGE]
    unsplit = max(train(*flags, *BARE, "--max-update", 2).peaks)
    print(f"Unsplit, without saving or BLEU: {unsplit >> 20:,} MiB\n")
    print("| Backend | Work | Largest process, MiB | Share of unsplit |\n| --- | --- | --- | --- |")
    missed, search = [], ["--max-len-b", args.max_len]
    for name in args.backends:
        lanes = [*FOUR_LANES, "--pipeline-backend", name]
        with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
            text = Path(folder, "text")
            text.write_text("Zwei Hunde spielen im Schnee.\n" * 8)
            run = ["train", *flags, *lanes, "--pipeline-balance", "9,9,6,8", "--save-dir", folder]
            run += ["--eval-bleu", *search]
            commands = {
                "Train, validate and save": [*run, "--max-update", 2],
                "Resume, validate and save": [*run, "--max-update", 3],
                "Translate": ["translate", "--path", folder, "--input", text, "--cpu", *lanes],
            }
            for work, command in commands.items():
                peak = max(measure.run([*PIPETRAIN, *command], limit=unsplit // 2).peaks)
                print(f"| {name} | {work} | {peak >> 20:,} | {peak / unsplit:.0%} |", flush=True)
                missed += [f"{name} needs over half: {work}"] * (peak > unsplit / 2)
    return missed


def pretrained(args: argparse.Namespace) -> list[str]:
    flags = [args.data, "-s", "en", "-t", "de", "--finetune-from-model", f"hf://{BART}", "--cpu"]
    flags += measure.PLAIN_FINETUNING
    flags += ["--max-tokens", 256, "--pipeline-chunks", 4, "--lr", 1e-5, "--max-update", 2]
    flags += ["--eval-bleu", "--min-len", 1, "--max-len-b", args.max_len]
    unsplit = max(train(*flags).peaks)
    print(f"Unsplit: {unsplit >> 20:,} MiB\n")
    print("| Backend | Processes, MiB | Largest share of unsplit |\n| --- | --- | --- |")
    missed = []
    for name in args.backends:
        lanes = [*FOUR_LANES, "--pipeline-backend", name, "--pipeline-balance", "7,8,7,6"]
        peaks = train(*flags, *lanes).peaks
        each = ", ".join(f"{peak >> 20:,}" for peak in peaks)
        print(f"| {name} | {each} | {max(peaks) / unsplit:.0%} |", flush=True)
        missed += [f"a lane of {name} holds too much"] * (max(peaks) > MOST_SHARE * unsplit)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parts = {"saving": saving, "large": large, "pretrained": pretrained}
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--max-len", type=int, default=200)
    args = parser.parse_args()
    print(measure.machine(), end="\n\n")
    if missed := parts[args.part](args):
        sys.exit(f"failed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
