"""The training loop and what surrounds it: rates, validation, checkpoints, reports."""
