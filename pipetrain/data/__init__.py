"""Text, tokenisers, binary corpora and batches."""
