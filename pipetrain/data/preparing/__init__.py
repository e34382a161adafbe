"""Learning a vocabulary, and writing a corpus's token ids."""
