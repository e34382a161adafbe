"""The layers that the built-in families share. Activations are packed: [tokens, width]."""
