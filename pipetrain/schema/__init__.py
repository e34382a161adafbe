"""Every setting, as plain dataclasses that any layer may read."""

from pipetrain.schema.data import DataConfig
from pipetrain.schema.generation import GenerationConfig
from pipetrain.schema.keys import (
    KEYS,
    SECTIONS,
    Key,
    fields_with,
    find_key,
    flatten,
    keys_with,
    nest,
    with_settings,
)
from pipetrain.schema.model import LORA_TARGETS, ModelConfig
from pipetrain.schema.option import Tag
from pipetrain.schema.origin import Origin
from pipetrain.schema.rules import complete_config, config_from_dict
from pipetrain.schema.sections import (
    MAX_CHUNKS,
    CheckpointConfig,
    CommonConfig,
    Config,
    OptimizationConfig,
    PipelineConfig,
)

__all__ = [
    "KEYS",
    "LORA_TARGETS",
    "MAX_CHUNKS",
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
    "Tag",
    "complete_config",
    "config_from_dict",
    "fields_with",
    "find_key",
    "flatten",
    "keys_with",
    "nest",
    "with_settings",
]
