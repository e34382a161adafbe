"""The checkpoint format: one safetensors file, which holds data and never code.

Tensors are `model/NAME`, the optimiser's `SLOT/NAME`, `ema/NAME` for a weight's moving average,
`first_step/NAME` for the optimiser's step at which a weight was unfrozen, and `codec/FILE` for the
tokenizer's bytes.
The metadata has the format version; the config, the progress and each tensor's checksum as JSON;
and a digest over those, the tensors' names and shapes, and the tokenizer.

Format 1 has no checksums, and other names in its progress.
Formats 1 and 2 have absolute paths, where format 3 has the stand-ins of `path_record`.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from pipetrain.checkpoints.path_record import hide_paths, record_paths, reveal_paths
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import Checksums, TensorFile, write_tensors
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.pretrained import MANIFEST, PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.optimizer import AVERAGE
from pipetrain.runtime.tensors import Spec, TensorSource
from pipetrain.schema import Config, flatten, from_dict, nest
from pipetrain.schema.upgrading import upgraded
from pipetrain.system.files import replacing_own

FORMAT_VERSION = 3
_FILES = "codec/"
_AVERAGES = f"{AVERAGE}/"


@dataclass
class Checkpoint:
    config: Config
    tokenizer: Tokenizer | None
    """None for a model from fairseq, which keeps its dictionaries with the data."""
    progress: Progress
    tensors: TensorSource

    @property
    def weights(self) -> TensorSource:
        return self.tensors.starting("model/")

    @property
    def without_optimizer(self) -> TensorSource:
        return self.tensors.starting("model/", _AVERAGES)

    def weights_to_use(self, name: str, use_ema: bool | None = None) -> TensorSource:
        """The moving averages or the weights themselves; by default, what the run validated."""
        if not (self.config.generation.use_ema if use_ema is None else use_ema):
            return self.weights
        averages = self.tensors.renamed(_AVERAGES, "model/")
        if not averages.specs:
            raise UserError(
                f"{name} has no moving average of its weights, since it was not trained with "
                "--store-ema. Leave --use-ema out."
            )
        return self.weights | averages

    @property
    def run(self) -> str:
        """Which run it is from. Where that is not stored, the settings have to tell."""
        settings = self.config.checkpoint.save_dir, self.config.data.path, self.config.common.seed
        return self.progress.run or hashlib.sha256(ascii(settings).encode()).hexdigest()[:32]


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Under a name that the caller knows to be its own."""
    try:
        with replacing_own(path) as file:
            record_paths(write_into(file, checkpoint), path.parent)
    except OSError as error:
        raise could_not_save(path, error) from None


def write_into(path: Path, checkpoint: Checkpoint) -> dict[str, str]:
    """Write the file, and return the paths that were left out of it."""
    files = checkpoint.tokenizer.to_files() if checkpoint.tokenizer else {}
    tensors = checkpoint.tensors | TensorSource.of(
        {_FILES + n: torch.frombuffer(bytearray(b), dtype=torch.uint8) for n, b in files.items()}
    )
    trees = asdict(checkpoint.config), asdict(checkpoint.progress)
    paths = hide_paths(*trees)
    config, progress = map(json.dumps, trees)

    def metadata(checksums: Checksums) -> dict[str, str]:
        parts = {"config": config, "progress": progress, "checksums": json.dumps(checksums)}
        digest = _digest(list(parts.values()), tensors.specs, files)
        return {"format_version": str(FORMAT_VERSION), **parts, "digest": digest}

    write_tensors(path, tensors, metadata)
    return paths


def could_not_save(path: Path, error: OSError) -> RunError:
    return RunError(
        f"could not write {path}: {error.strerror or error}\n"
        "  Earlier checkpoints are whole. Make room, then run the same command again."
    )


def read_checkpoint(path: Path) -> Checkpoint:
    """Tensors stay on the disk, and are checked as they are read."""
    try:
        file = TensorFile(path)
        metadata, tensors = file.metadata, TensorSource(file.specs, file.pieces)
        version = _version(metadata.get("format_version", ""), path)
        files = {
            key.removeprefix(_FILES): tensors.read(key).numpy().tobytes()
            for key in tensors.starting(_FILES).specs
        }
        parts = [metadata[name] for name in ["config", "progress"] + ["checksums"] * (version > 1)]
        if metadata.get("digest") != _digest(parts, file.specs, files):
            raise _damaged(path, "its header does not match its digest")
        specs = {key: spec for key, spec in file.specs.items() if not key.startswith(_FILES)}
        pieces = file.pieces
        if version > 1:
            pieces = partial(file.checked_pieces, json.loads(parts[2]), partial(_damaged, path))
        config, progress = reveal_paths(list(map(json.loads, parts[:2])), path.resolve().parent)
        return Checkpoint(
            from_dict(nest(upgraded(flatten(config)))),
            _tokenizer(files),
            Progress.from_dict(progress, version),
            TensorSource(specs, pieces),
        )
    except UserError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _damaged(path, str(error)) from None


def _tokenizer(files: Mapping[str, bytes]) -> Tokenizer | None:
    if MANIFEST in files:
        return PretrainedTokenizer.from_files(files)
    return SubwordTokenizer.from_files(files) if files else None


def _version(text: str, path: Path) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise _damaged(path, "it has no format version")
    if int(text) > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {text}, which is newer than this pipetrain's "
            f"{FORMAT_VERSION}. Upgrade pipetrain."
        )
    return int(text)


def _digest(parts: list[str], specs: Mapping[str, Spec], files: Mapping[str, bytes]) -> str:
    layout = [[key, str(specs[key].dtype), *specs[key].shape] for key in sorted(specs)]
    digest = hashlib.sha256(json.dumps([*parts, layout]).encode())
    for name in sorted(files):
        digest.update(files[name])
    return digest.hexdigest()


def _damaged(path: Path, why: str) -> UserError:
    return UserError(
        f"{path} is truncated, damaged or not a pipetrain checkpoint: {why}.\n"
        "  Copy it again, or use another checkpoint."
    )
