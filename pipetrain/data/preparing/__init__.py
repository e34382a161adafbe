"""Learns a vocabulary, and writes a corpus's token ids."""
