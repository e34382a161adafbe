"""Composing the config from packaged defaults, a user's file, flags and overrides."""
