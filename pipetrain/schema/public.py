"""The settings that may leave the machine."""

from pipetrain.schema.keys import public_settings

__all__ = ["public_settings"]
