"""Folders that are filled once, and the cache that is made of them."""
