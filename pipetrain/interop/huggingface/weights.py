"""Opening a Hugging Face model's weight files as one source of tensors."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from pipetrain.checkpoints.tensor_file import TensorFile
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.repository import MODEL_WEIGHTS, Repository
from pipetrain.interop.unpickle import unpickle
from pipetrain.runtime.tensors import TensorSource


def open_weights(repository: Repository, files: Sequence[str] = MODEL_WEIGHTS) -> TensorSource:
    """Open the first of `files` that the repository has, whole or in shards."""
    for whole in files:
        if path := repository.find(whole):
            return _open_file(path)
        if index := repository.read_json(f"{whole}.index.json"):
            names = sorted(set(map(str, index.get("weight_map", {}).values())))
            tensors = TensorSource.of({})
            for name in names:
                tensors |= _open_file(_find_shard(repository, name))
            return tensors
    raise UserError(f"{repository.name} has no {' or '.join(files)}, whole or in shards.")


def _find_shard(repository: Repository, name: str) -> Path:
    """Return the path of a shard that the index names, which must lie in the model's folder."""
    if re.fullmatch(r"[\w.-]+", name) and (path := repository.find(name)):
        return path
    raise UserError(
        f"{repository.name} lacks {name}, which its index names. Copy or download it again."
    )


def _open_file(path: Path) -> TensorSource:
    """Open one safetensors or PyTorch file of named tensors."""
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


def tensors_equal(source: TensorSource, first: str, second: str) -> bool:
    """Return whether two of the source's tensors have the same shape, dtype and values."""
    if source.specs[first] != source.specs[second]:
        return False
    return all(map(torch.equal, source.pieces(first), source.pieces(second)))
