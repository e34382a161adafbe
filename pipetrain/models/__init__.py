"""Families of models, each as a list of blocks."""
