"""The checkpoint format: one safetensors file, which holds data and never code.

Tensors are `model/NAME`, `exp_avg/NAME`, `exp_avg_sq/NAME`, and `codec/FILE` for the bytes of the
dictionaries and the tokeniser. The metadata has the format version, and the config and progress as
JSON, with a digest over them, the tensors' names and shapes, and the codec.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipetrain.data.codec import Codec
from pipetrain.errors import RunError, UserError
from pipetrain.schema import Config, from_dict
from pipetrain.training.atomic import replacing
from pipetrain.training.progress import Progress

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 32 << 20


@dataclass
class Checkpoint:
    config: Config
    codec: Codec | None
    """None for a model from fairseq, which keeps its dictionaries with the data."""
    progress: Progress
    tensors: Mapping[str, Tensor]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The tensors without Adam's moments."""
        return {key: tensor for key, tensor in self.tensors.items() if key.startswith("model/")}


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    files = checkpoint.codec.to_files() if checkpoint.codec else {}
    tensors, seen = {}, set()
    for key, tensor in checkpoint.tensors.items():
        # safetensors refuses two names for one tensor, which a user's own module may have.
        tensors[key] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    for name, content in files.items():
        tensors[f"codec/{name}"] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "config": json.dumps(asdict(checkpoint.config)),
        "progress": json.dumps(asdict(checkpoint.progress)),
    }
    metadata["digest"] = _digest(metadata, tensors, files)
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, metadata)
    except (SafetensorError, OSError) as error:
        raise could_not_save(path, error) from None


def could_not_save(path: Path, error: Exception) -> RunError:
    return RunError(
        f"could not write {path}: {error}\n"
        "  Earlier checkpoints are whole. Make room, then run the same command again."
    )


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as start:
        header_bytes = int.from_bytes(start.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise _damaged(path, f"its header would exceed the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        file: Any = safe_open(path, "pt")
        metadata = file.metadata() or {}
        _check_version(metadata.get("format_version", ""), path)
        # These are views of the mapped file, so each lane reads only its own from the disk.
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        files = {
            key.removeprefix("codec/"): tensor.numpy().tobytes()
            for key, tensor in tensors.items()
            if key.startswith("codec/")
        }
        if metadata.get("digest") != _digest(metadata, tensors, files):
            raise _damaged(path, "its header does not match its digest")
        return Checkpoint(
            from_dict(json.loads(metadata["config"])),
            Codec.from_files(files) if files else None,
            Progress.from_dict(json.loads(metadata["progress"])),
            {key: tensor for key, tensor in tensors.items() if not key.startswith("codec/")},
        )
    except UserError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _damaged(path, str(error)) from None


def _check_version(version: str, path: Path) -> None:
    if not version.isdecimal() or int(version) < 1:
        raise _damaged(path, "it has no format version")
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, which is newer than this pipetrain's "
            f"{FORMAT_VERSION}. Upgrade pipetrain."
        )


def _digest(
    metadata: Mapping[str, str], tensors: Mapping[str, Tensor], files: Mapping[str, bytes]
) -> str:
    layout = [[key, str(tensors[key].dtype), *tensors[key].shape] for key in sorted(tensors)]
    digest = hashlib.sha256(json.dumps([metadata["config"], metadata["progress"], layout]).encode())
    for name in sorted(files):
        digest.update(files[name])
    return digest.hexdigest()


def _damaged(path: Path, why: str) -> UserError:
    return UserError(
        f"{path} is truncated, damaged or not a pipetrain checkpoint: {why}.\n"
        "  Copy it again, or use another checkpoint."
    )
