"""What a card is written from."""

from dataclasses import dataclass

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.interop.exports.model import ExportModel
from pipetrain.schema.lineage import Lineage


@dataclass(frozen=True)
class ExportFacts:
    """An export, and the checkpoint that it was made from."""

    model: ExportModel
    """The model with the export's languages, prefix and search."""
    checkpoint: Checkpoint
    """The model as its run left it."""
    lineage: Lineage
    format: str
    quantization: str | None
    uses_ema: bool

    @property
    def is_trained(self) -> bool:
        """Return whether a run made the weights, and not just a conversion."""
        return self.checkpoint.progress.num_updates > 0
