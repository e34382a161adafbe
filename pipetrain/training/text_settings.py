"""The settings of decoding that follow from the training text."""

from collections.abc import Collection

from pipetrain.data.training_data import TrainingData
from pipetrain.schema import Config


def with_text_settings(config: Config, fixed: Collection[str], data: TrainingData) -> Config:
    """Return the config of a new run. The keys in `fixed` keep their values."""
    return config
