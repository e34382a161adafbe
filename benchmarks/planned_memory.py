"""The memory that `pipetrain plan` gives NLLB 3.3B, from a config with its sizes and no weights.

    python benchmarks/planned_memory.py

Training with LoRA on long sentences should take about as much with attention dropout as without,
and decoding in bf16 should fit a card of 16 GB. The script fails if either is not so.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import PIPETRAIN

NLLB_3B = {
    "model_type": "m2m_100",
    "vocab_size": 256206,
    "d_model": 2048,
    "max_position_embeddings": 1024,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 8192),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 16),
    **dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop"], 0.0),
}
LORA = "--lora-rank 16 --bf16 --max-tokens 4096 --sentence-length 1024 --pipeline-chunks 1"
DROPOUT_MAY_ADD = 0.05
CARD_GIB = 13  # What tensors may take of the smallest card of 16 GB, which has 14.6 GiB.
GIB = 2**30


def plan(model_flag: str, model: Path, flags: str) -> dict:
    print(f"pipetrain plan {model_flag} NLLB {flags} --json", file=sys.stderr)
    command = [*map(str, PIPETRAIN), "plan", model_flag, str(model), *flags.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def training_peak(model: Path, more: str = "") -> int:
    """The cap only keeps this machine's own memory from refusing the plan."""
    flags = f"{LORA} --cpu --pipeline-memory-cap 1000 {more}".strip()
    return plan("--finetune-from-model", model, flags)["lanes"][0]["peak_bytes"]


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    ).parse_args()
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        model = Path(name)
        (model / "config.json").write_text(json.dumps(NLLB_3B))
        dropped, plain = training_peak(model), training_peak(model, "--attention-dropout 0")
        decoding = plan("--path", model, f"--bf16 --beam 5 --pipeline-memory-cap {CARD_GIB}")
    (lane,), added = decoding["lanes"], dropped / plain - 1
    print("| NLLB 3.3B in bf16 | Planned peak, GiB | |")
    print("| --- | --- | --- |")
    print(f"| LoRA on 4 pairs of 1,024 tokens, no attention dropout | {plain / GIB:.1f} | |")
    print(f"| The same with attention dropout | {dropped / GIB:.1f} | {added:+.1%} |")
    print(
        f"| Decoding with a beam of 5, within {CARD_GIB} GiB | {lane['peak_bytes'] / GIB:.1f} "
        f"| {lane['weight_bytes'] / GIB:.1f} of weights; {decoding['sentences']} sentences |"
    )
    if added > DROPOUT_MAY_ADD:
        sys.exit(f"attention dropout adds {added:.1%}, which is more than {DROPOUT_MAY_ADD:.0%}")


if __name__ == "__main__":
    main()
