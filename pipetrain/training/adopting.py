"""Taking a stored model's architecture and settings into a run that starts from it."""

import copy
from collections.abc import Collection
from dataclasses import asdict, replace

from pipetrain.checkpoints.fit import FREE_KEYS, TUNING_KEYS
from pipetrain.schema import Config, ModelConfig, complete, from_dict
from pipetrain.schema.pretrained import Pretrained

# Whether weights are tied shows only in the weights, which --print-config does not read.
_FROM_THE_WEIGHTS = {
    *("model.pretrained", "model.share_all_embeddings", "model.share_decoder_input_output_embed")
}


def adopt(config: Config, given: Collection[str], stored: Config) -> Config:
    """For the keys that the user has not set. A contradiction is left for a later check to find.

    A pretrained model also brings its dropouts, its length limits and its way of decoding.
    """
    config, pretrained = copy.deepcopy(config), stored.model.pretrained
    if config.model.factory or not (pretrained or config.checkpoint.finetune_from_model):
        return config
    if _was_printed_for(config.model, stored.model):
        given = set(given) - _FROM_THE_WEIGHTS
    own = TUNING_KEYS | {"factory"} | ({"arch"} if pretrained else FREE_KEYS)
    # Learned positions have as many rows as they had.
    if stored.model.encoder_learned_pos or stored.model.decoder_learned_pos:
        own -= {"max_source_positions", "max_target_positions"}
    for key, value in vars(stored.model).items():
        if (
            key not in own
            and f"model.{key}" not in given
            and ("model.arch" not in given or pretrained)
        ):
            setattr(config.model, key, value)
    for key, value in vars(stored.generation).items() if pretrained else ():
        if f"generation.{key}" not in given and key != "use_ema":
            setattr(config.generation, key, value)
    config = from_dict(asdict(config))
    complete(config)
    return config


def _was_printed_for(asked: ModelConfig, stored: ModelConfig) -> bool:
    """Whether `asked` describes this very pretrained model, as --print-config shows it."""
    if not (asked.pretrained and stored.pretrained):
        return False
    details = [Pretrained.parse(model.pretrained) for model in (asked, stored)]
    return replace(details[0], tied_inputs=details[1].tied_inputs) == details[1]
