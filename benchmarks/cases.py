"""The settings in which pipetrain is compared with its peer, and how the peer is run."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import measure

PEER = Path(__file__).parent / "peer"

_RECIPE = [
    *("--optimizer", "adam", "--adam-betas", "(0.9, 0.98)", "--weight-decay", 1e-4),
    *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", 0.1),
    *("--lr-scheduler", "inverse_sqrt", "--distributed-world-size", 1),
]
_IWSLT = [
    *(*_RECIPE, "--share-decoder-input-output-embed", "--dropout", 0.3, "--max-tokens", 4096),
    *("--lr", 5e-4, "--warmup-updates", 4000),
]
FLAGS = {
    "iwslt": [*_IWSLT, "--arch", "transformer_iwslt_de_en"],
    "reference": [
        *(*_IWSLT, "--arch", "transformer_iwslt_de_en_pipeline_parallel"),
        *("--pipeline-model-parallel", "--pipeline-chunks", 16, "--distributed-no-spawn"),
        *("--pipeline-balance", "[1,3,5,3,3,1]", "--pipeline-devices", "[0,1,0,2,3,0]"),
    ],
    # Its arithmetic costs next to nothing, so it shows the host's work.
    "narrow": [
        *(*_RECIPE, "--arch", "transformer_iwslt_de_en", "--share-decoder-input-output-embed"),
        *("--encoder-embed-dim", 16, "--encoder-ffn-embed-dim", 32, "--decoder-ffn-embed-dim", 32),
        *("--decoder-embed-dim", 16, "--dropout", 0.3, "--batch-size", 32, "--pipeline-chunks", 16),
    ],
    "small": [
        *(*_RECIPE, "--arch", "transformer", "--share-all-embeddings", "--dropout", 0.1),
        *("--encoder-layers", 2, "--encoder-embed-dim", 128, "--encoder-ffn-embed-dim", 512),
        *("--decoder-layers", 2, "--encoder-attention-heads", 4, "--decoder-attention-heads", 4),
        *("--max-tokens", 2048, "--lr", 2e-3, "--warmup-updates", 300),
    ],
}


def common_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA", help="a prepared corpus")
    parser.add_argument(
        "--workdir", type=Path, required=True, help="for fairseq's environment and the runs"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cores", type=int, help="all by default")
    return parser


def device_flags(args: argparse.Namespace) -> list[str]:
    return ["--cpu"] * (args.device == "cpu")


def fairseq(args: argparse.Namespace, command: str) -> list:
    """The words that run one of fairseq's commands. It is installed on first use."""
    folder = args.workdir / "peer"
    if not (folder / "bin/fairseq-train").exists():
        subprocess.run([PEER / "install.sh", folder], check=True, stdout=sys.stderr)
    return [folder / "bin/python", PEER / "launch.py", command]


def train_peer(
    command: list, flags: list, args: argparse.Namespace, log_interval: int = 1
) -> measure.Training:
    quiet = ["--disable-validation", "--log-interval", log_interval, "--log-format", "json"]
    done = measure.run([*command, *flags, *quiet], args.cores)
    rows = map(json.loads, re.findall(r"train_inner \| (\{.*\})", done.output))
    numbers = [{key: float(value) for key, value in row.items()} for row in rows]
    return measure.Training(**vars(done), rows=numbers)
