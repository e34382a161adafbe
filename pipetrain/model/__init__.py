"""The translation transformer as a list of blocks."""
