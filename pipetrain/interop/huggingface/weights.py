"""A Hugging Face model's weight files, as one source of tensors under the usual names."""

import re
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from pipetrain.checkpoints.tensor_file import TensorFile
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.repository import MODEL_WEIGHTS, Repository
from pipetrain.interop.unpickle import unpickle
from pipetrain.runtime.tensors import TensorSource


def stored_tensors(repository: Repository, files: Sequence[str] = MODEL_WEIGHTS) -> TensorSource:
    """Open the first of `files` that the repository has, whole or in shards."""
    for whole in files:
        if path := repository.find(whole):
            return _open(path)
        if index := repository.read_json(f"{whole}.index.json"):
            names = sorted(set(map(str, index.get("weight_map", {}).values())))
            return reduce(or_, (_open(_shard(repository, n)) for n in names), TensorSource.of({}))
    raise UserError(f"{repository.name} has no {' or '.join(files)}, whole or in shards.")


def _shard(repository: Repository, name: str) -> Path:
    if re.fullmatch(r"[\w.-]+", name) and (path := repository.find(name)):
        return path
    raise UserError(
        f"{repository.name} lacks {name}, which its index names. Copy or download it again."
    )


def _open(path: Path) -> TensorSource:
    if path.suffix == ".safetensors":
        try:
            file = TensorFile(path)
        except (SafetensorError, ValueError, LookupError) as error:
            raise UserError(
                f"{path} is truncated or damaged: {error}. Copy or download it again."
            ) from None
        return TensorSource(file.specs, file.pieces)
    state = unpickle(path)
    if not (isinstance(state, dict) and all(isinstance(t, Tensor) for t in state.values())):
        raise UserError(
            f"{path} holds something else than named tensors. Copy or download it again."
        )
    return TensorSource.of(state)


def are_equal(source: TensorSource, first: str, second: str) -> bool:
    return first == second or (
        source.specs[first] == source.specs[second]
        and all(map(torch.equal, source.pieces(first), source.pieces(second)))
    )
