"""Taking a stored model's architecture and settings into a run that starts from it."""

import copy
from collections.abc import Collection
from dataclasses import asdict

from pipetrain.checkpoints.fit import FREE_KEYS, TUNING_KEYS
from pipetrain.schema import Config, complete, from_dict


def adopt(config: Config, given: Collection[str], stored: Config) -> Config:
    """For the keys that the user has not set. A contradiction is left for a later check to find.

    A pretrained model also brings its dropouts, its length limits and its way of decoding.
    """
    config, pretrained = copy.deepcopy(config), stored.model.pretrained
    if config.model.factory or not (pretrained or config.checkpoint.finetune_from_model):
        return config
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
