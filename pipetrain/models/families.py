"""The table of model families, and the choice of one for a config."""

from pipetrain.models.custom.family import CustomFamily
from pipetrain.models.decoder_only import DecoderOnlyFamily
from pipetrain.models.family import Family
from pipetrain.models.pretrained import BartFamily, T5Family
from pipetrain.models.transformer import TransformerFamily
from pipetrain.schema import ModelConfig
from pipetrain.schema.origin import DECODER_TYPES

FAMILIES: dict[str, type[Family]] = {
    "transformer": TransformerFamily,
    "t5": T5Family,
    "mt5": T5Family,
    "bart": BartFamily,
    "mbart": BartFamily,
    "marian": BartFamily,
    "m2m_100": BartFamily,
    **dict.fromkeys(DECODER_TYPES, DecoderOnlyFamily),
}
"""Keyed by a pretrained model's type, or by --arch. Every other --arch sizes the transformer."""


def family_of(config: ModelConfig) -> type[Family]:
    """Return the class that builds this model. Its capabilities can be read without an instance."""
    if config.origin.model_type:
        return FAMILIES[config.origin.model_type]
    if config.origin.is_custom:
        return CustomFamily
    return FAMILIES.get(config.arch, TransformerFamily)
