"""Opening MODEL: a run's folder, a checkpoint, or a model from fairseq or Hugging Face."""

import re
from pathlib import Path

from pipetrain.checkpoints.fit import embedding_rows
from pipetrain.checkpoints.folder import BEST, LAST, first_existing
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.data.text import unreadable
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq
from pipetrain.interop.huggingface.checkpoint import read_huggingface, read_outline
from pipetrain.interop.huggingface.repository import HUB, HUB_NAME, is_huggingface
from pipetrain.schema import Config

_MODEL_FILE = re.compile(
    r".*\.(safetensors|pt|bin|json|model|spm)|(merges|vocab|dict\..*)\.txt"
    r"|config\.yaml|metrics\.jsonl|train\.log"
)


def open_model(name: str | Path, with_weights: bool = True) -> Checkpoint:
    """Without `with_weights`, none need be downloaded."""
    if _is_pretrained(name):
        return read_huggingface(str(name), with_weights)
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            found = first_existing(path, [BEST, LAST, "checkpoint_best.pt", "checkpoint_last.pt"])
            if not found:
                raise UserError(f"{name} holds no {BEST} or {LAST}. Name a run's folder or a file.")
            path = found
        with path.open("rb") as file:
            start = file.read(9)
    except FileNotFoundError:
        advice = "Expected a run's folder, a checkpoint, a fairseq .pt or a Hugging Face model."
        if ":" in str(name):
            advice += " Ensembles are not supported; see pipetrain average."
        elif HUB_NAME.fullmatch(str(name)) and path.suffix not in (".pt", ".safetensors"):
            advice += f" For a model on the hub, write {HUB}{name}"
        raise UserError(f"{name} does not exist. {advice}") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if path.suffix == ".safetensors" or start.endswith(b"{"):
        return read_checkpoint(path)
    return read_fairseq(path)


def open_outline(name: str) -> tuple[Config, Vocabulary]:
    """Enough to list the model's blocks. A Hugging Face model needs only its config for it."""
    if _is_pretrained(name):
        return read_outline(name)
    checkpoint = open_model(name)
    own = checkpoint.tokenizer
    return checkpoint.config, own.vocabulary if own else dictionary_vocabulary(
        *embedding_rows(checkpoint)
    )


def model_files(name: str | Path) -> list[Path]:
    """The files that make up MODEL, and that no output may replace. Its folder may hold others."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return [path]
    return [file for file in path.iterdir() if _MODEL_FILE.fullmatch(file.name)]


def _is_pretrained(name: str | Path) -> bool:
    return is_huggingface(str(name)) and not first_existing(Path(name).expanduser(), [BEST, LAST])
