"""Runs pipetrain and its peers on a simulated GPU in bf16, and counts one update or translation.

Each run first collects the garbage of the one before, which would count towards its peak.
"""

import gc
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
import transformers
from made_up_models import LANGUAGES
from peer import plain, transformers_loop

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.cli.main import main
from pipetrain.runtime.engine import Engine
from pipetrain.training.updater import Updater
from tests.simulator.counts import Counts, counting

BEAM, LORA_RANK = 5, 16
_ON_ONE_GPU = ["-s", "de", "-t", "en", "--bf16", "--pipeline-devices", 0]


class Update(NamedTuple):
    """The counts of a run's second update. The first also sets things up."""

    whole: Counts
    gradients: Counts
    step: Counts


def pipetrain(*args: object) -> None:
    """Run the command in this process. Its failure ends the benchmark."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as log:
        status = main([str(arg) for arg in args])
    if status:
        sys.exit(log.getvalue())


@contextmanager
def _counted_calls(owner: object, name: str) -> Iterator[list[Counts]]:
    """Count each call of a method by itself."""
    method, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        with counting() as counts:
            calls.append(counts)
            return method(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        yield calls


def _training_flags(text: Path, flags: list) -> list[str]:
    common = [*_ON_ONE_GPU, "--required-batch-size-multiple", 1, "--max-update", 2]
    return [str(flag) for flag in (text, *common, *flags)]


def our_update(text: Path, *flags: object, chunks: int = 1) -> Update:
    gc.collect()
    with (
        tempfile.TemporaryDirectory() as folder,
        _counted_calls(Updater, "update") as updates,
        _counted_calls(Engine, "accumulate") as gradients,
        _counted_calls(Engine, "step") as steps,
    ):
        bare = ["--disable-validation", "--no-save", "--save-dir", folder]
        pipetrain("train", *_training_flags(text, ["--pipeline-chunks", chunks, *flags]), *bare)
    return Update(updates[1], gradients[1], steps[1])


def plain_update(text: Path, *flags: object) -> Counts:
    gc.collect()
    _, config = parse_arguments(
        COMMANDS["train"], lambda parser: None, _training_flags(text, flags)
    )
    updates = plain.updates(config)
    next(updates)
    with counting() as counts:
        next(updates)
    return counts


def batch_of(model: Path, text: Path) -> transformers.BatchEncoding:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **LANGUAGES)
    sides = ((text / f"train.{lang}").read_text().splitlines() for lang in ("de", "en"))
    return transformers_loop.make_batch(tokenizer, *sides)


def transformers_update(
    folder: Path,
    text: Path,
    make_optimizer: Callable = transformers_loop.make_optimizer,
    lora: bool = False,
) -> Update:
    gc.collect()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).cuda().train()
    if lora:
        adapters = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    optimizer, batch = make_optimizer(model), batch_of(folder, text)
    transformers_loop.update(model, optimizer, batch, bf16=True)
    with (
        counting() as whole,
        _counted_calls(transformers_loop, "accumulate") as gradients,
        _counted_calls(optimizer, "step") as steps,
    ):
        transformers_loop.update(model, optimizer, batch, bf16=True)
    return Update(whole, gradients[0], steps[0])


def our_translation(model: Path, source: Path, tokens: int, per_source_token: int = 0) -> Counts:
    """Count a whole command that translates each line into at least so many tokens."""
    gc.collect()
    search = ["--beam", BEAM, "--min-len", tokens]
    search += ["--max-len-a", per_source_token, "--max-len-b", tokens]
    with counting() as counts:
        pipetrain("translate", "--path", model, "--input", source, *_ON_ONE_GPU, *search)
    return counts


def transformers_translation(folder: Path, source: Path, tokens: int) -> Counts:
    gc.collect()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **LANGUAGES)
    batch = tokenizer(source.read_text().splitlines(), padding=True, return_tensors="pt")
    with counting() as counts:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.bfloat16)
        search = {"num_beams": BEAM, "min_new_tokens": tokens, "max_new_tokens": tokens}
        model.cuda().generate(**batch.to("cuda"), **search).tolist()
    return counts


def growth(smaller: Counts, larger: Counts, units: int) -> Counts:
    """Return what each of the larger run's further units adds. The peak is that run's own."""
    rates = {}
    for name in ("launches", "bytes_moved", "host_waits", "unaligned_products"):
        before, after = getattr(smaller, name), getattr(larger, name)
        changes = {key: (after[key] - before[key]) / units for key in before | after}
        rates[name] = Counter({key: change for key, change in changes.items() if change})
    return Counts(**rates, peak_bytes=larger.peak_bytes)
