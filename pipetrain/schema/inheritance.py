"""The one rule for a stored model's settings: a key keeps its stored value unless it is given."""

import enum
from collections.abc import Collection
from typing import Any

from pipetrain.schema.keys import KEYS, Key, keys_with
from pipetrain.schema.model import ModelConfig
from pipetrain.schema.option import Tag
from pipetrain.schema.paths import is_hidden
from pipetrain.schema.sections import Config


class Purpose(enum.Enum):
    """What a command does with a stored model, which decides the keys that it inherits."""

    RESUME = enum.auto()
    """A resumed run inherits every key that is not tied to one command."""
    FINETUNE = enum.auto()
    """A new run inherits the architecture. A Hugging Face model adds its dropouts and decoding."""
    DECODE = enum.auto()
    """Decoding inherits the way in which the run validated."""
    GENERATE = enum.auto()
    """As fairseq-generate does, decoding takes its defaults, unless the model is Hugging Face's."""


def inherited_settings(stored: Config, given: Collection[str], purpose: Purpose) -> dict[str, Any]:
    """Return the stored values, by dotted key, that hold for a command that sets `given`."""
    limit = keys_with(Tag.OUTPUT_LENGTH)
    is_published = stored.model.origin.is_decoder_only and stored.generation.training_text is None
    if is_published and purpose is not Purpose.RESUME and not limit.isdisjoint(given):
        given = {*given, *limit}  # --max-len-b 20 alone means 20 tokens.
    keys = [key for key in KEYS.values() if _is_inherited(key, stored.model, purpose)]
    values = {key.name: key.get(stored) for key in keys if key.name not in given}
    return {name: value for name, value in values.items() if not is_hidden(value)}


def _is_inherited(key: Key, model: ModelConfig, purpose: Purpose) -> bool:
    if key.has(Tag.NOT_INHERITED | Tag.RESTORING):
        return False
    if purpose is Purpose.RESUME:
        return True
    is_huggingface = model.origin.is_huggingface
    if purpose is not Purpose.FINETUNE:
        if key.section == "generation":
            return purpose is Purpose.DECODE or is_huggingface
        return key.name == "data.truncate_source"

    if key.section == "generation":
        return is_huggingface and key.name != "generation.use_ema"
    if key.section != "model" or key.name == "model.arch" or key.has(Tag.TUNING):
        return False
    if is_huggingface:
        return True
    if key.has(Tag.MAX_POSITIONS):  # Learned positions have a row each.
        return model.encoder_learned_pos or model.decoder_learned_pos
    return not key.has(Tag.SAME_WEIGHTS)
