"""Opening MODEL: a run's folder, a checkpoint, or a model or adapter from another tool."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from pipetrain.checkpoints.compatibility import check_dictionaries, vocabulary_sizes
from pipetrain.checkpoints.folder import (
    BEST,
    LAST,
    first_existing,
    latest_checkpoint,
    list_checkpoints,
)
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.data.folders import folder_configs
from pipetrain.data.opening import prepared_tokenizer
from pipetrain.data.text import refuse_unreadable, unreadable_error
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq
from pipetrain.interop.huggingface.loading import base_folder, open_pretrained, pretrained_outline
from pipetrain.interop.huggingface.repository import HUB, HUB_NAME, is_huggingface
from pipetrain.schema import Config, DataConfig
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_MODEL_FILE = re.compile(
    r".*\.(safetensors|pt|bin|idx|model|spm|codes)|(merges|vocab|dict\..*)\.txt"
    r"|(.*config|tokenizer|.*vocab|.*tokens.*|.*\.index|pipetrain)\.json"
    r"|(config|metrics|train)(\.pipetrain)?\.(yaml|jsonl|log)"
)


def ensemble_member_names(name: str) -> list[str]:
    """Split an ensemble `A:B` into its models. A colon in hf:// or in an existing path stays."""
    parts, names = re.split(":(?!//)", name), []
    while parts:
        longer = range(len(parts), 1, -1)
        count = next((count for count in longer if _exists(":".join(parts[:count]))), 1)
        names.append(":".join(parts[:count]))
        del parts[:count]
    for member in names:
        if len(names) > 1 and not (member.startswith(HUB) or _exists(member)):
            raise UserError(
                f"{name} does not exist, and as an ensemble it names {member!r}, which does not "
                "either. Expected a model, or several with colons between them."
            )
    return names


def resolve_checkpoint(name: str | Path) -> str:
    """Return the checkpoint file that MODEL names. A Hugging Face model's name stays as it is."""
    path = expand_home(name)
    with refuse_unreadable(path):
        if _is_pretrained(name):
            return str(name)
        if path.is_dir():
            ours = first_existing(path, [BEST]) or latest_checkpoint(path)
            from_fairseq = first_existing(path, ["checkpoint_best.pt", "checkpoint_last.pt"])
            if checkpoint := ours or from_fairseq:
                return str(checkpoint)
            raise UserError(f"{name} holds no {BEST} or {LAST}. Name a run's folder or a file.")
        if ours := _safetensors_for_pt(path):
            log.info(f"{name} does not exist, so {ours} is used")
        return str(ours or path)


def open_model(
    name: str | Path, with_weights: bool = True, data: DataConfig | None = None
) -> Checkpoint:
    """Open any kind of model as a checkpoint.

    Without `with_weights`, the weights may be missing. `data` picks a pretrained model's task.
    """
    if _is_pretrained(name):
        return open_pretrained(str(name), with_weights, data)
    path = Path(resolve_checkpoint(name))
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except FileNotFoundError:
        advice = "Expected a run's folder, a checkpoint, a fairseq .pt or a Hugging Face model."
        if ":" in str(name):
            advice += " An ensemble can only translate and score; see pipetrain average."
        elif HUB_NAME.fullmatch(str(name)) and path.suffix not in (".pt", ".safetensors"):
            advice += f" For a model on the hub, write {HUB}{name}"
        raise UserError(f"{name} does not exist. {advice}") from None
    except OSError as error:
        raise unreadable_error(path, error) from None
    if path.suffix == ".safetensors" or start.endswith(b"{"):
        return read_checkpoint(path)
    return read_fairseq(path)


def open_base_model(name: str, data: DataConfig, with_weights: bool = True) -> Checkpoint:
    """Open the model to fine-tune. One of fairseq's takes DATA's vocabulary if tags are to join."""
    checkpoint = open_model(name, with_weights, data)
    if not (checkpoint.is_from_fairseq and data.both_directions):
        return checkpoint
    if not (tokenizer := prepared_tokenizer(folder_configs(data)[0], None)):
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data, but DATA is raw "
            "text. Prepare it with the model's --srcdict and --joined-dictionary, and give that."
        )
    check_dictionaries(checkpoint, tokenizer, name)
    return replace(checkpoint, tokenizer=tokenizer)


def open_outline(name: str, data: DataConfig | None = None) -> tuple[Config, Vocabulary]:
    """Return a model's config and vocabulary, which are enough to list its blocks."""
    if _is_pretrained(name):
        return pretrained_outline(name, data)
    checkpoint = open_model(name)
    if checkpoint.tokenizer:
        return checkpoint.config, checkpoint.tokenizer.vocabulary
    return checkpoint.config, dictionary_vocabulary(*vocabulary_sizes(checkpoint))


def model_files(name: str | Path) -> list[Path]:
    """List MODEL's own files, which no output may replace. Its folder may hold others."""
    path = expand_home(name)
    if not path.is_dir():
        return [_safetensors_for_pt(path) or path]
    folders = filter(None, [path, base_folder(path)])
    return [
        file for folder in folders for file in folder.iterdir() if _MODEL_FILE.fullmatch(file.name)
    ]


def _exists(name: str) -> bool:
    """Return whether the path exists, or for a `.pt` name, our file of the same stem."""
    path = expand_home(name)
    # Path.exists would raise for a name that is too long to be a path.
    places = [path, path.with_suffix(".safetensors")] if path.suffix == ".pt" else [path]
    return bool(name) and any(map(os.path.exists, places))


def _is_pretrained(name: str | Path) -> bool:
    """Return whether the name is a Hugging Face model, and not the folder of a run."""
    return is_huggingface(str(name)) and not list_checkpoints(expand_home(name))


def _safetensors_for_pt(path: Path) -> Path | None:
    """Return our checkpoint for a missing `.pt` path, as pasted from a fairseq command."""
    if path.suffix == ".pt" and not path.exists():
        return first_existing(path.parent, [f"{path.stem}.safetensors"])
    return None
