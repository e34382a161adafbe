"""Every setting, as plain dataclasses that any layer may read."""

from pipetrain.schema.data import DataConfig
from pipetrain.schema.generation import SEARCH_KEYS, GenerationConfig
from pipetrain.schema.keys import KEYS, SECTIONS, Key, as_flat, find_key, flatten, nest
from pipetrain.schema.model import LORA_TARGETS, ModelConfig
from pipetrain.schema.pretrained import Origin
from pipetrain.schema.rules import complete, from_dict
from pipetrain.schema.sections import (
    MAX_CHUNKS,
    CheckpointConfig,
    CommonConfig,
    Config,
    OptimizationConfig,
    PipelineConfig,
    ValidationConfig,
)

__all__ = [
    "KEYS",
    "LORA_TARGETS",
    "MAX_CHUNKS",
    "SEARCH_KEYS",
    "SECTIONS",
    "CheckpointConfig",
    "CommonConfig",
    "Config",
    "DataConfig",
    "GenerationConfig",
    "Key",
    "ModelConfig",
    "OptimizationConfig",
    "Origin",
    "PipelineConfig",
    "ValidationConfig",
    "as_flat",
    "complete",
    "find_key",
    "flatten",
    "from_dict",
    "nest",
]
