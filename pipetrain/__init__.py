"""Train translation transformers, or any torch model, split into pipeline stages."""

import importlib
from typing import TYPE_CHECKING, Any

from pipetrain.planning.blocks import Block

if TYPE_CHECKING:
    from pipetrain.api.pipeline import Pipeline
    from pipetrain.api.translator import Translator

__version__ = "0.2.0"

__all__ = ["Block", "Pipeline", "Translator", "__version__"]


def __getattr__(name: str) -> Any:
    """Imported on use, since torch takes seconds and `--help` must not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"pipetrain.api.{name.lower()}"), name)
