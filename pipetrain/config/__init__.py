"""Composing a Config from packaged defaults, a config file, flags and key=value."""

from pipetrain.config.compose import ConfigRequest
from pipetrain.config.files import architectures, packaged_configs, to_yaml
from pipetrain.config.values import parse_value

__all__ = ["ConfigRequest", "architectures", "packaged_configs", "parse_value", "to_yaml"]
