"""Reading fairseq's checkpoints."""

from pipetrain.fairseq.checkpoint import FairseqCheckpoint, read_checkpoint

__all__ = ["FairseqCheckpoint", "read_checkpoint"]
