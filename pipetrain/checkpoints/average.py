"""The mean of several checkpoints' weights."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor

from pipetrain.checkpoints.compatibility import check_same_direction, check_same_model
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.errors import UserError
from pipetrain.models.tuned_weights import stored_new_rows
from pipetrain.models.tuning import lora_alpha
from pipetrain.runtime.tensors import TensorSource, TensorSpec
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_ADVICE = "Average checkpoints of one run."


def average(named: Sequence[tuple[str, Checkpoint]]) -> Checkpoint:
    """Return the mean of named checkpoints, with the last one's config and no optimiser state.

    Each piece of the mean is worked out when it is read.
    """
    *others, (last_name, last) = named
    specs, tokenizer = last.weights.specs, last.tokenizer
    for name, other in others:
        check_same_model(other.config.model, last.config.model, name, _ADVICE)
        check_same_direction(other, name, last.tokenizer or last.config.data, last_name, _ADVICE)
        tokenizer = tokenizer or other.tokenizer
        if tokenizer and other.tokenizer and tokenizer.prompt != other.tokenizer.prompt:
            raise UserError(
                f"{name} has the prompt {other.tokenizer.prompt!r}, but {last_name} has "
                f"{tokenizer.prompt!r}. {_ADVICE}"
            )
        other_words = (
            tokenizer and other.tokenizer and not tokenizer.same_vocabulary(other.tokenizer)
        )
        other_rows = stored_new_rows(other.weights) != stored_new_rows(last.weights)
        if other_words or other_rows or _weight_shapes(other) != _weight_shapes(last):
            raise UserError(f"{name} and {last_name} differ in vocabulary or tensors. {_ADVICE}")
    _warn_of_odd_sets(named)
    config, with_averages = last.config, last.without_optimizer.specs
    if all(other.without_optimizer.specs.keys() == with_averages.keys() for _, other in others):
        specs = with_averages
    else:
        log.warning("only some of these have a moving average, so the mean has none")
        config = replace(config, generation=replace(config.generation, use_ema=False))

    specs = {key: _widest([each.tensors.specs[key] for _, each in named]) for key in specs}

    def pieces(key: str) -> Iterator[Tensor]:
        readers = [other.tensors.pieces(key) for _, other in others]
        for piece in last.tensors.pieces(key):
            if piece.is_floating_point():
                total = sum((next(reader) for reader in readers), piece.double())
                piece = (total / len(named)).to(specs[key].dtype)
            yield piece

    tensors = TensorSource(specs, pieces)
    if rank := config.model.lora_rank:
        tensors |= _concatenate_adapters(
            [checkpoint.tensors for _, checkpoint in named], tensors, rank
        )
        # With the same alpha and n times the rank, each of the n adapters counts 1/n.
        model = replace(
            config.model, lora_rank=rank * len(named), lora_alpha=lora_alpha(config.model)
        )
        config = replace(config, model=model)
    progress = replace(last.progress, run=uuid.uuid4().hex, averaged=len(named))
    progress.last_validation = []
    return Checkpoint(config, tokenizer, progress, tensors)


def is_average(path: Path) -> bool:
    """Return whether a file is a checkpoint that `average` made."""
    try:
        return read_checkpoint(path).progress.averaged > 0
    except (OSError, UserError):
        return False


def _concatenate_adapters(
    sources: Sequence[TensorSource], mean: TensorSource, rank: int
) -> TensorSource:
    """Return adapters that hold those of all sources side by side, and so add up their products.

    The product of the factors' means would not be the mean of their products.
    """
    specs = {}
    for key, spec in mean.specs.items():
        if key.endswith(".lora.down"):
            specs[key] = TensorSpec((spec.shape[0] * len(sources), spec.shape[1]), spec.dtype)
        elif key.endswith(".lora.up"):
            specs[key] = TensorSpec((spec.shape[0], spec.shape[1] * len(sources)), spec.dtype)

    def read(key: str) -> Tensor:
        factors = [source.read(key) for source in sources]
        if key.endswith(".down"):  # Each adapted part of a matrix has `rank` rows here.
            factors = [factor.unflatten(0, (-1, rank)) for factor in factors]
        return torch.cat(factors, 1)

    return TensorSource.lazy(specs, read)


def _widest(specs: Sequence[TensorSpec]) -> TensorSpec:
    """Return a spec that holds them all. Frozen matrices may be stored in 16 bits."""
    return TensorSpec(specs[-1].shape, reduce(torch.promote_types, (spec.dtype for spec in specs)))


def _weight_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {key: spec.shape for key, spec in checkpoint.weights.specs.items()}


def _warn_of_odd_sets(named: Sequence[tuple[str, Checkpoint]]) -> None:
    """Warn of a single checkpoint, of checkpoints from different runs, and of duplicates."""

    def run(name: str, checkpoint: Checkpoint) -> object:
        """Identify a checkpoint's run. Another tool's model is also told by its folder."""
        if checkpoint.progress.run or Path(name).suffix == ".safetensors":
            return checkpoint.run_id
        return checkpoint.run_id, _model_folder(name)

    if len(named) == 1:
        log.warning(f"{named[0][0]} is the only checkpoint, so the mean has its weights")
    if others := [name for name, each in named if run(name, each) != run(*named[0])]:
        log.warning(
            f"{named[0][0]} and {others[0]} are from different runs. Their mean is useless unless "
            "both went on from the same trained weights; score it before you use it."
        )
    for (name, one), (other_name, other) in combinations(named, 2):
        if name == other_name or (one.progress.run and one.progress == other.progress):
            log.warning(f"{name} and {other_name} are the same checkpoint, so it counts twice")


def _model_folder(name: str) -> Path:
    """Return the folder that a model is, or lies in."""
    path = expand_home(name).absolute()
    return path.parent if path.is_file() else path
