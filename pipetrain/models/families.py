"""Which family a config names."""

from pipetrain.models.custom.family import CustomFamily
from pipetrain.models.family import Family
from pipetrain.models.pretrained import BartFamily, T5Family
from pipetrain.models.transformer import TransformerFamily
from pipetrain.schema import ModelConfig
from pipetrain.schema.pretrained import Pretrained

_PRETRAINED: dict[str, type[Family]] = {
    **dict.fromkeys(["t5", "mt5"], T5Family),
    **dict.fromkeys(["bart", "mbart", "marian", "m2m_100"], BartFamily),
}


def family_of(config: ModelConfig) -> type[Family]:
    if config.pretrained:
        return _PRETRAINED[Pretrained.parse(config.pretrained).type]
    return CustomFamily if config.factory else TransformerFamily
