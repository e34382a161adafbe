"""The checkpoint format: one safetensors file, which holds data and never code.

Tensors are `model/NAME`, the optimiser's `STATE/NAME`, `ema/NAME` for a weight's moving average,
`first_step/NAME` for the optimiser's step at which a weight was unfrozen, `reference/KEY` for
DPO's scores of the starting model, and `codec/FILE` for the tokenizer's bytes.
The metadata has the format version; the config, the progress and each tensor's checksum as JSON;
and a digest over those, the tensors' names and shapes, and the tokenizer.

A checkpoint may leave out frozen weights, and then names the file of `frozen` that has them. It
still lists them, and its checksums and its digest cover them.

Absolute paths are replaced by the stand-ins of `path_record`. `upgrading` has the earlier formats.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from pipetrain.checkpoints.frozen import NEEDS, describe_frozen, is_frozen_file, open_frozen
from pipetrain.checkpoints.path_record import hide_paths, reveal_paths
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import Checksums, TensorFile, write_tensors
from pipetrain.checkpoints.upgrading import upgrade_progress
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.loading import load_tokenizer
from pipetrain.errors import UserError
from pipetrain.runtime.lane_writers import LaneWriters
from pipetrain.runtime.optimizer import AVERAGE
from pipetrain.runtime.tensors import TensorSource, TensorSpec
from pipetrain.schema import Config
from pipetrain.schema.upgrading import read_stored_config

FORMAT_VERSION = 3
REFERENCE_PREFIX = "reference/"
_JSON_PARTS = ("config", "progress", "checksums")
_TOKENIZER_PREFIX = "codec/"
_EMA_PREFIX = f"{AVERAGE}/"


@dataclass
class Checkpoint:
    """A model with all that is needed to resume or use it. Its tensors are read on demand."""

    config: Config
    tokenizer: Tokenizer | None
    """None for a model from fairseq, which keeps its dictionaries with the data."""
    progress: Progress
    tensors: TensorSource

    @property
    def is_from_fairseq(self) -> bool:
        return self.tokenizer is None

    @property
    def weights(self) -> TensorSource:
        return self.tensors.with_prefix("model/")

    @property
    def without_optimizer(self) -> TensorSource:
        """The weights and their moving averages."""
        return self.tensors.with_prefix("model/", _EMA_PREFIX)

    def weights_to_use(self, name: str, use_ema: bool | None = None) -> TensorSource:
        """Return the moving averages or the raw weights; by default, those that the run validated.

        `name` stands for the checkpoint in an error.
        """
        if not (self.config.generation.use_ema if use_ema is None else use_ema):
            return self.weights
        averages = self.tensors.replace_prefix(_EMA_PREFIX, "model/")
        if not averages.specs:
            raise UserError(
                f"{name} has no moving average of its weights, since it was not trained with "
                "--store-ema. Leave --use-ema out."
            )
        return self.weights | averages

    @property
    def run_id(self) -> str:
        """The id of the checkpoint's run, or a hash of its settings if none is stored."""
        settings = self.config.checkpoint.save_dir, self.config.data.path, self.config.common.seed
        return self.progress.run or hashlib.sha256(ascii(settings).encode()).hexdigest()[:32]


def write_into(
    path: Path,
    checkpoint: Checkpoint,
    lanes: LaneWriters | None = None,
    frozen: Checksums | None = None,
) -> dict[str, str]:
    """Write a checkpoint straight into `path`, and return the absolute paths left out of it.

    `lanes` hold its tensors. `frozen` has the checksums of those that a frozen file holds for it.
    """
    frozen = frozen or {}
    files = checkpoint.tokenizer.to_files() if checkpoint.tokenizer else {}
    tensors = checkpoint.tensors | TensorSource.of(
        {
            _TOKENIZER_PREFIX + name: torch.frombuffer(bytearray(content), dtype=torch.uint8)
            for name, content in files.items()
        }
    )
    trees = asdict(checkpoint.config), asdict(checkpoint.progress)
    paths = hide_paths(*trees)
    config, progress = map(json.dumps, trees)

    def metadata(checksums: Checksums) -> dict[str, str]:
        of_all = json.dumps(checksums | frozen)
        parts = {"config": config, "progress": progress, "checksums": of_all}
        digest = _digest(list(parts.values()), tensors.specs, files)
        needs = describe_frozen(tensors.specs, frozen) if frozen else {}
        return {"format_version": str(FORMAT_VERSION), **parts, **needs, "digest": digest}

    write_tensors(path, tensors.without(frozen), metadata, lanes)
    return paths


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint of any format. Tensors stay on the disk, and are checked when read."""
    try:
        file = TensorFile(path)
        if is_frozen_file(file):
            raise UserError(
                f"{path} holds only the frozen weights of a run. Name one of its checkpoints."
            )
        metadata, tensors = file.metadata, TensorSource(file.specs, file.pieces)
        version = _parse_version(metadata.get("format_version", ""), path)
        codec = tensors.with_prefix(_TOKENIZER_PREFIX)
        files = {
            key.removeprefix(_TOKENIZER_PREFIX): codec.read(key).numpy().tobytes()
            for key in codec.specs
        }
        if "checksums" in metadata:
            checksums = json.loads(metadata["checksums"])
            pieces = partial(file.checked_pieces, checksums, partial(_damage_error, path))
            tensors = TensorSource(file.specs, pieces)
        if NEEDS in metadata:
            tensors = open_frozen(path, metadata, _damage_error) | tensors
        parts = [metadata[name] for name in _JSON_PARTS if name in metadata]
        if metadata.get("digest") != _digest(parts, tensors.specs, files):
            raise _damage_error(path, "its header does not match its digest")
        tensors = tensors.without(codec.specs)
        config, progress = reveal_paths(list(map(json.loads, parts[:2])), path.resolve().parent)
        progress = upgrade_progress(progress, version, config, tensors.specs, path)
        return Checkpoint(
            read_stored_config(config),
            load_tokenizer(files) if files else None,
            Progress.from_dict(progress),
            tensors,
        )
    except UserError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _damage_error(path, str(error)) from None


def _parse_version(text: str, path: Path) -> int:
    """Return the format's number, and refuse one that is missing or newer than ours."""
    if not text.isdecimal() or int(text) < 1:
        raise _damage_error(path, "it has no format version")
    if int(text) > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {text}, which is newer than this pipetrain's "
            f"{FORMAT_VERSION}. Upgrade pipetrain."
        )
    return int(text)


def _digest(parts: list[str], specs: Mapping[str, TensorSpec], files: Mapping[str, bytes]) -> str:
    """Hash the JSON metadata, the tensors' names and shapes, and the tokenizer's files."""
    layout = [[key, str(specs[key].dtype), *specs[key].shape] for key in sorted(specs)]
    digest = hashlib.sha256(json.dumps([*parts, layout]).encode())
    for name in sorted(files):
        digest.update(files[name])
    return digest.hexdigest()


def _damage_error(path: Path, why: str) -> UserError:
    return UserError(
        f"{path} is truncated, damaged or not a pipetrain checkpoint: {why}.\n"
        "  Copy it again, or use another checkpoint."
    )
