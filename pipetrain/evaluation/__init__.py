"""Measuring a model on a split: its loss, its translations and their scores."""
