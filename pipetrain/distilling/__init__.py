"""Sequence-level distillation: a teacher's translations become an ordinary corpus."""
