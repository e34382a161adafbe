"""Train translation transformers split into pipeline stages."""

__version__ = "0.1.0"

__all__ = ["__version__"]
