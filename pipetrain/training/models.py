"""Opening MODEL: a run's folder, a checkpoint, or a file that fairseq wrote."""

from collections.abc import Sequence
from pathlib import Path

from pipetrain import fairseq
from pipetrain.data.codec import Codec
from pipetrain.data.text import unreadable
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, DataConfig, ModelConfig
from pipetrain.training.checkpoint import Checkpoint, read_checkpoint
from pipetrain.training.progress import Progress

LAST = "checkpoint_last.safetensors"
BEST = "checkpoint_best.safetensors"

# Weights mean the same whatever these are.
_FREE = {"arch", "factory", "dropout", "attention_dropout", "activation_dropout"}
_FREE |= {"max_source_positions", "max_target_positions"}


def first_existing(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def open_model(name: str | Path) -> Checkpoint:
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
        ensemble = (
            " Ensembles are not supported; see pipetrain average." if ":" in str(name) else ""
        )
        raise UserError(
            f"{name} does not exist. Expected a run's folder, a checkpoint or a fairseq .pt file."
            + ensemble
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None
    if path.suffix == ".safetensors" or start.endswith(b"{"):
        return read_checkpoint(path)
    old = fairseq.read_checkpoint(path)
    progress = Progress(
        num_updates=old.num_updates,
        adam_steps=old.adam_steps,
        epoch=old.epoch,
        batches_done=old.batches_done,
        best=old.best,
        loss_scale=old.loss_scale,
    )
    return Checkpoint(old.config, None, progress, old.tensors)


def check_same_model(stored: ModelConfig, wanted: ModelConfig, name: object, advice: str) -> None:
    def shape(model: ModelConfig) -> dict[str, object]:
        tied = model.share_decoder_input_output_embed or model.share_all_embeddings
        return {**vars(model), "share_decoder_input_output_embed": tied}

    if bool(stored.factory) != bool(wanted.factory):
        raise (
            factory_needed(stored, name)
            if stored.factory
            else UserError(
                f"{name} is pipetrain's transformer, not a model from --model-factory. {advice}"
            )
        )
    there, here = shape(stored), shape(wanted)
    differences = [
        f"\n  {KEYS[f'model.{key}'].flags[0]} is {there[key]} there and {here[key]} here"
        for key in there
        if key not in _FREE and there[key] != here[key]
    ]
    if differences:
        raise UserError(f"{name} holds another model:{''.join(differences)}\n  {advice}")


def check_direction(codec: Codec, data: DataConfig, name: object, advice: str) -> None:
    own = codec.source_lang, codec.target_lang
    asked = data.source_lang or own[0], data.target_lang or own[1]
    if asked != own:
        raise UserError(
            f"found -s {asked[0]} -t {asked[1]}, but {name} translates {own[0]} to {own[1]}. "
            + advice
        )


def factory_needed(stored: ModelConfig, name: object) -> UserError:
    return UserError(
        f"{name} was built by the function {stored.factory!r}, and a checkpoint never imports code "
        "by itself.\n  If you trust that code, name it with --model-factory."
    )


def check_dictionaries(checkpoint: Checkpoint, codec: Codec, name: object) -> None:
    """A fairseq model has no dictionaries to compare, but its embeddings have their sizes."""
    source = checkpoint.tensors["model/source_embedding.weight"]
    target = checkpoint.tensors.get("model/target_embedding.weight", source)
    found = len(codec.source_dictionary), len(codec.target_dictionary)
    if found != (len(source), len(target)):
        raise UserError(
            f"{name} was trained with dictionaries of {len(source):,} and {len(target):,} entries, "
            f"but DATA has {found[0]:,} ({codec.source_lang}) and {found[1]:,} "
            f"({codec.target_lang}). Give the folder that the model was trained on."
        )
