"""The cases of gpu_counts.py. Each takes an empty folder, and yields rows and targets.

Launches and host waits do not depend on a model's width or a batch's size, so most are small here.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cases
import transformers
from counted_runs import (
    LORA_RANK,
    batch_of,
    growth,
    our_translation,
    our_update,
    pipetrain,
    plain_update,
    transformers_translation,
    transformers_update,
)
from made_up_models import NLLB_VOCABULARY, save_nllb, save_t5, write_pairs
from safetensors import safe_open

from tests.simulator.counts import Counts

_PAIRS = 13  # They fit in one batch.


class Row(NamedTuple):
    work: str
    tool: str
    counts: Counts


class Target(NamedTuple):
    what: str
    value: float
    most: float
    peer: tuple[str, float] | None = None
    """Another tool's name and value, which ours must be below."""

    @property
    def is_met(self) -> bool:
        return self.value <= self.most and (self.peer is None or self.value < self.peer[1])


Results = Iterator[Row | Target]


def _tuning(model: Path) -> list:
    return ["--finetune-from-model", model, "--clip-norm", 1, "--max-tokens", 4096]


def iwslt(folder: Path) -> Results:
    text, data = (
        write_pairs(folder / "text", _PAIRS, [f"w{n}" for n in range(999)]),
        folder / "data",
    )
    prepare = ["-s", "de", "-t", "en", "--bpe", "none", "--trainpref", text / "train"]
    pipetrain("prepare", *prepare, "--destdir", data)
    flags = cases.FLAGS["iwslt"]
    one, four = (our_update(data, *flags, chunks=n).whole for n in (1, 4))
    peer = plain_update(data, *flags)
    yield Row("IWSLT, an update", "pipetrain", one)
    yield Row("IWSLT, an update in 4 chunks", "pipetrain", four)
    yield Row("IWSLT, an update", "nn.Transformer", peer)
    beside = "nn.Transformer", peer.launches.total()
    yield Target("Launches for an IWSLT update in one chunk", one.launches.total(), 800, beside)


def _deep_nllb(folder: Path) -> tuple[Path, Path]:
    return save_nllb(folder / "model", layers=24, width=32), write_pairs(folder / "text", _PAIRS)


def nllb(folder: Path) -> Results:
    model, text = _deep_nllb(folder)
    work = "NLLB 3.3B's depth, an update"
    yield Row(work, "pipetrain", our_update(text, *_tuning(model)).whole)
    yield Row(work, "transformers", transformers_update(model, text).whole)


def lora(folder: Path) -> Results:
    model, text = _deep_nllb(folder)
    ours = our_update(text, *_tuning(model), "--lora-rank", LORA_RANK).whole
    peer = transformers_update(model, text, lora=True).whole
    work = "NLLB 3.3B's depth, an update with LoRA"
    yield Row(work, "pipetrain", ours)
    yield Row(work, "PEFT", peer)
    beside = "PEFT", peer.launches.total()
    yield Target("Launches with LoRA at NLLB 3.3B's depth", ours.launches.total(), 5281, beside)


def adafactor(folder: Path) -> Results:
    def their_optimizer(model):
        return transformers.Adafactor(model.parameters(), 1e-4, relative_step=False)

    model, text = _deep_nllb(folder)
    ours = our_update(text, *_tuning(model), "--optimizer", "adafactor").step
    work = "NLLB 3.3B's depth, an Adafactor step"
    yield Row(work, "pipetrain", ours)
    yield Row(work, "transformers", transformers_update(model, text, their_optimizer).step)
    yield Target("Launches for an Adafactor step there", ours.launches.total(), 1500)


def loss(folder: Path) -> Results:
    """Batches of two sizes are compared, so that the bytes of the weights drop out."""
    model = save_nllb(folder / "model", layers=1, width=32, vocabulary=NLLB_VOCABULARY)
    texts = [write_pairs(folder / f"text{pairs}", pairs) for pairs in (2, 5)]
    tokens = [int((batch_of(model, text)["labels"] >= 0).sum()) for text in texts]
    logits = (tokens[1] - tokens[0]) * NLLB_VOCABULARY
    ours = [our_update(text, *_tuning(model), "--label-smoothing", 0.1).gradients for text in texts]
    peer = [transformers_update(model, text).gradients for text in texts]
    work = f"NLLB's vocabulary, the gradients of {tokens[1]} tokens"
    yield Row(work, "pipetrain", ours[1])
    yield Row(work, "transformers", peer[1])
    # Of each logit's bytes, 6 are the least that the output layer's three products move.
    each, peers = (growth(*runs, logits).bytes_moved.total() - 6 for runs in (ours, peer))
    yield Target("Bytes moved for each logit of the loss", each, 24, ("transformers", peers))
    unaligned = sum(counts.unaligned_products.total() for counts in ours)
    yield Target("Unaligned products in training with NLLB's vocabulary", unaligned, 0)

    decoding = our_translation(model, texts[0] / "train.de", 3)
    yield Row("NLLB's vocabulary, a short translation", "pipetrain", decoding)
    unaligned = decoding.unaligned_products.total()
    yield Target("Unaligned products in decoding with NLLB's vocabulary", unaligned, 0)


def t5(folder: Path) -> Results:
    model, text = save_t5(folder / "model", 128, 256), write_pairs(folder / "text", _PAIRS)
    work = "t5-small's depth, an update"
    ours = our_update(text, *_tuning(model), "--optimizer", "adam").whole
    yield Row(work, "pipetrain", ours)
    yield Row(work, "transformers", transformers_update(model, text).whole)


def decoding(folder: Path) -> Results:
    """Translations of two lengths are compared, so that loading and the prefill drop out."""
    model = save_nllb(folder / "model", layers=6, width=32)
    source = write_pairs(folder / "text", 5) / "train.de"
    ours, peer = (
        growth(translate(model, source, 10), translate(model, source, 26), 16)
        for translate in (our_translation, transformers_translation)
    )
    work = "IWSLT's depth, a decoded token"
    yield Row(work, "pipetrain", ours)
    yield Row(work, "transformers", peer)

    # The model never ends a sentence by itself. Here the limit ends one at every step.
    runs = []
    for lines in (8, 24):
        source.write_text("".join(f"{' '.join('a' * n)}\n" for n in range(1, lines + 1)))
        runs.append(our_translation(model, source, 2, per_source_token=1))
    ending = growth(*runs, 16)
    yield Row(f"{work} that ends a sentence", "pipetrain", ending)
    waits = max(counts.host_waits.total() for counts in (ours, ending))
    yield Target("Host waits for each decoded token", waits, 1)


def weights(folder: Path) -> Results:
    """Models of two sizes are compared, so that buffers of a fixed size drop out."""
    models = [save_nllb(folder / f"model{n}", n, 512, 8_000 * n + 6) for n in (1, 2)]
    (source := folder / "source.de").write_text("a b c\n")
    sizes = [_count_weights(model) for model in models]
    ours = [our_translation(model, source, 3) for model in models]
    work = f"{sizes[1] / 1e6:.0f}M weights, a short translation"
    yield Row(work, "pipetrain", ours[1])
    yield Row(work, "transformers", transformers_translation(models[1], source, 3))
    each = (ours[1].peak_bytes.total() - ours[0].peak_bytes.total()) / (sizes[1] - sizes[0])
    yield Target("Bytes a weight in `translate --bf16`, to one decimal", round(each, 1), 2)


def _count_weights(model: Path) -> int:
    with safe_open(model / "model.safetensors", "pt") as file:
        return sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
