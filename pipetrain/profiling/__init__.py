"""Measuring blocks and hardware, and choosing a split from that."""
