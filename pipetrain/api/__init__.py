"""The engine for ordinary torch modules. Only what `pipetrain` itself exports is public."""
