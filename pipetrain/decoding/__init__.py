"""Beam search and scores."""
