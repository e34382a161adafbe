"""Shows training pairs in other cases and in other subwords."""
