"""The layers of the built-in families: plain torch modules over `pipetrain.operators`."""
