"""Measures blocks and hardware, and chooses a split from that."""
