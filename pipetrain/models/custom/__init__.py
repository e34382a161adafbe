"""Running ordinary torch modules as blocks, for `Pipeline` and for --model-factory."""
