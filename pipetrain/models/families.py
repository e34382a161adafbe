"""Which family a config names."""

from pipetrain.models.custom.family import CustomFamily
from pipetrain.models.family import Family
from pipetrain.models.transformer import TransformerFamily
from pipetrain.schema import ModelConfig


def family_of(config: ModelConfig) -> type[Family]:
    return CustomFamily if config.factory else TransformerFamily
