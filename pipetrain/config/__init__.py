"""Composing a Config from packaged defaults, a config file, flags and key=value."""

from pipetrain.config.compose import ConfigRequest, compose
from pipetrain.config.files import architectures, packaged_configs, to_yaml
from pipetrain.config.values import parse_value

__all__ = [
    "ConfigRequest",
    "architectures",
    "compose",
    "packaged_configs",
    "parse_value",
    "to_yaml",
]
