"""The bytes that --quantize gives a weight, and the peak memory of a whole LoRA run with it.

The model has NLLB's layers and 240 million random weights, stored in bfloat16. A run loads it,
writes its frozen weights, trains on one pair, and saves. A tiny model shows what Python takes.
"""

import argparse
import tempfile
from pathlib import Path
from types import SimpleNamespace

from made_up_models import save_nllb, write_pairs
from measure import PIPETRAIN, PLAIN_FINETUNING, machine, run
from safetensors.torch import load_file, save_file

from pipetrain.loading.models import open_outline
from pipetrain.models.task import Task
from pipetrain.runtime.building import build_meta_modules
from pipetrain.runtime.quantized import quantized_in

MIB = 2**20


def bytes_a_weight(model: str, kind: str) -> dict[str, float]:
    """Return the figure for all matrices together, and for those of each format."""
    config, vocabulary = open_outline(model)
    config.model.quantize = kind
    blocks = Task(config, SimpleNamespace(vocabulary=vocabulary)).blocks()
    matrices = quantized_in(build_meta_modules(blocks).values())
    groups = {"all": matrices} | {
        m.kind: [n for n in matrices if n.kind == m.kind] for m in matrices
    }
    return {
        name: sum(m.codes.nbytes + m.scales.nbytes for m in group) / sum(m.numel() for m in group)
        for name, group in groups.items()
    }


def measure_run(model: Path, data: Path, kind: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [*PIPETRAIN, "train", data, "-s", "de", "-t", "en", "--cpu", *PLAIN_FINETUNING]
        command += ["--finetune-from-model", model, "--lora-rank", 2, "--quantize", kind]
        command += ["--batch-size", 1, "--max-update", 1, "--disable-validation"]
        done = run([*command, "--save-dir", folder])
        saved = Path(folder, "checkpoint_last.safetensors").stat().st_size
    return f"peak {done.peaks[0] / MIB:,.0f} MiB, checkpoint {saved / MIB:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="only count these models' bytes, from configs")
    if models := parser.parse_args().models:
        for name in models:
            figures = bytes_a_weight(name, "nf4").items()
            print(name, ", ".join(f"{group} {size:.4f}" for group, size in figures))
        return
    print(machine())
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as name:
        folder = Path(name)
        data = write_pairs(folder / "data", 4)
        print("a tiny model:", measure_run(save_nllb(folder / "tiny", 1, 16), data, "nf4"))
        file = save_nllb(folder / "large", 8, 1024, vocabulary=5000) / "model.safetensors"
        save_file({key: w.bfloat16() for key, w in load_file(file).items()}, file)
        for kind in ("none", "int8", "nf4"):
            print(f"--quantize {kind}:", measure_run(file.parent, data, kind), flush=True)


if __name__ == "__main__":
    main()
