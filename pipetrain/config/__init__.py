"""Composing a Config from packaged defaults, a config file, flags and key=value."""

from pipetrain.config.compose import Request, compose
from pipetrain.config.files import architectures, packaged_configs, to_yaml
from pipetrain.config.values import parse

__all__ = ["Request", "architectures", "compose", "packaged_configs", "parse", "to_yaml"]
