"""The corpora that can be fetched and prepared by name."""
