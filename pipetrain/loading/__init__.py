"""Opening a model of any origin, and loading the batches of a split."""
