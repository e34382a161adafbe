"""Parallel text and its token ids, as they are read."""
