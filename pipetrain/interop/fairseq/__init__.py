"""Reading fairseq's checkpoints."""
