"""Exports a model to each format, and counts the lines that the other tool translates as we do.

    python benchmarks/exports.py --path checkpoints --input test.de --lines 200 \\
        --fairseq FOLDER/bin/python
    python benchmarks/exports.py --path hf://google-t5/t5-small --input test.en -s en -t de --beam 4
    python benchmarks/exports.py --path llm-run --input test.de --formats huggingface peft

Other flags go to `translate` and `export` alike. Each tool gets the raw text and the export's own
settings; a decoder-only model runs through its export's example.py. A format that refuses the model
is reported with its reason.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
import transformers
from peer.converted import open_ctranslate2

from pipetrain.cli.main import main as pipetrain
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.segmenter import moses_detokenize, moses_tokenize
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.loading.models import open_model

BATCH = 32
LAUNCH = Path(__file__).parent / "peer" / "launch.py"


def by_transformers(folder: Path, sources: list[str], args: argparse.Namespace) -> list[str]:
    if (folder / "adapter_config.json").exists():
        import peft

        model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder)
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    search = transformers.GenerationConfig.from_pretrained(folder)
    ours = args.tokenizer
    moses = isinstance(ours, SubwordTokenizer) and ours.segmenter.moses
    if moses:
        sources = [moses_tokenize(line, ours.source_lang, split_dashes=True) for line in sources]
    found = []
    for first in range(0, len(sources), BATCH):
        batch = tokenizer(sources[first : first + BATCH], padding=True, return_tensors="pt")
        rows = model.generate(**batch, generation_config=search)
        found += tokenizer.batch_decode(rows, skip_special_tokens=True)
    return [moses_detokenize(line, ours.target_lang) for line in found] if moses else found


def by_ctranslate2(folder: Path, sources: list[str], args: argparse.Namespace) -> list[str]:
    return open_ctranslate2(folder, args.tokenizer, BATCH, intra_threads=args.threads)(sources)


def by_example(folder: Path, sources: list[str], args: argparse.Namespace) -> list[str]:
    done = subprocess.run(
        [sys.executable, folder / "example.py"],
        input="".join(f"{line}\n" for line in sources),
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": str(args.threads)},
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.split("\n")[:-1]


def by_fairseq(folder: Path, sources: list[str], args: argparse.Namespace) -> list[str]:
    """One sentence at a time, since its --max-len-a goes by the longest source in a batch."""
    stored = vars(torch.load(folder / "model.pt", weights_only=False, mmap=True)["args"])
    keys = [*json.loads(stored["eval_bleu_args"]), "source_lang", "target_lang", "tokenizer"]
    keys += ["bpe", "sentencepiece_model", "bpe_codes"]
    keys.remove("repetition_penalty")  # fairseq has no such flag.
    flags = [f"--{k.replace('_', '-')}={stored[k]}" for k in keys if stored.get(k) is not None]
    if args.tokenizer.segmenter.lowercase:
        sources = [line.lower() for line in sources]
    done = subprocess.run(
        [args.fairseq, LAUNCH.resolve(), "interactive", ".", "--path=model.pt", "--cpu", *flags],
        input="".join(f"{line}\n" for line in sources),
        capture_output=True,
        encoding="utf-8",
        cwd=folder,
        env=os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": str(args.threads)},
    )
    if done.returncode:
        sys.exit(done.stderr)
    return re.findall(r"^D-\d+\t.*?\t(.*)$", done.stdout, re.MULTILINE)


EXPORTS = {
    "huggingface": (by_transformers, ["--format", "huggingface"]),
    "ctranslate2": (by_ctranslate2, ["--format", "ctranslate2"]),
    "int8": (by_ctranslate2, ["--format", "ctranslate2", "--quantization", "int8"]),
    "fairseq": (by_fairseq, ["--format", "fairseq"]),
    "peft": (by_transformers, ["--format", "peft"]),
}


def compare(args: argparse.Namespace, flags: list[str], work: Path) -> None:
    sources = [line for line in islice(read_lines(args.input), args.lines) if line.strip()]
    (work / "sources").write_text("".join(f"{line}\n" for line in sources), encoding="utf-8")
    files = ["--input", str(work / "sources"), "--output", str(work / "ours")]
    # An export has the original weights, and translates each line whole.
    as_exported = ["--quantize", "none", "--split-sentences", "false"]
    if status := pipetrain(["translate", "--cpu", *as_exported, *flags, *files]):
        sys.exit(status)
    ours = list(read_lines(work / "ours"))
    prefix = args.tokenizer.source_prefix
    for name in args.formats:
        translate, own = EXPORTS[name]
        if args.tokenizer.prompt is not None:
            translate = by_example
        if name == "fairseq" and not args.fairseq:
            print(f"{name:<12} skipped without --fairseq")
        elif pipetrain(["export", *flags, *own, "--output", str(work / name)]):
            print(f"{name:<12} refused")
        else:
            found = translate(work / name, [prefix + line for line in sources], args)
            differing = [(a, b) for a, b in zip(ours, found, strict=True) if a.split() != b.split()]
            same = len(ours) - len(differing)
            print(f"{name:<12} {same} of {len(ours)} lines identical ({same / len(ours):.1%})")
            for a, b in differing[: args.show]:
                print(f"  ours:   {a}\n  theirs: {b}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--path", required=True, metavar="MODEL", help="it must have a tokeniser")
    parser.add_argument("--input", required=True, type=Path, help="raw text")
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("-s", "--source-lang")
    parser.add_argument("-t", "--target-lang")
    parser.add_argument("--formats", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    parser.add_argument("--fairseq", type=os.path.abspath, help="the python of peer/install.sh")
    parser.add_argument("--threads", type=int, default=1, help="for the other tools")
    parser.add_argument("--show", type=int, default=0, help="print so many differing lines")
    args, flags = parser.parse_known_args()
    torch.set_num_threads(args.threads)
    args.tokenizer = open_model(args.path, with_weights=False).tokenizer
    if args.source_lang and args.target_lang:
        args.tokenizer = args.tokenizer.with_languages(args.source_lang, args.target_lang)
        flags += ["-s", args.source_lang, "-t", args.target_lang]
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as work:
        compare(args, ["--path", args.path, *flags], Path(work))


if __name__ == "__main__":
    main()
