"""fairseq's checkpoints."""
