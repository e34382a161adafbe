"""COMET as a --scorer. Run it with a Python of its own, in which unbabel-comet is installed.

    comet_scorer.py SOURCES HYPOTHESES REFERENCES [MODEL]

MODEL is a name on the Hugging Face Hub, or a COMET checkpoint.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from comet import download_model, load_from_checkpoint


def main(
    sources: str, hypotheses: str, references: str, name: str = "Unbabel/wmt22-comet-da"
) -> None:
    files = (sources, hypotheses, references)
    sides = [Path(file).read_text(encoding="utf-8").splitlines() for file in files]
    samples = [{"src": src, "mt": mt, "ref": ref} for src, mt, ref in zip(*sides, strict=True)]
    with redirect_stdout(sys.stderr):  # Standard output is for the scores alone.
        model = load_from_checkpoint(name if Path(name).is_file() else download_model(name))
        scores = model.predict(samples, gpus=min(1, torch.cuda.device_count())).scores
    print(*scores, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
