"""Opening MODEL: a run's folder, a checkpoint, or a file that fairseq wrote."""

from pathlib import Path

from pipetrain.checkpoints.folder import BEST, LAST, first_existing
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.data.text import unreadable
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq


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
    return read_fairseq(path)
