"""A model's tokenizer, made ready for the text that the model is to be fine-tuned on."""

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.schema import DataConfig


def for_finetuning(tokenizer: Tokenizer | None, data: DataConfig) -> Tokenizer | None:
    """Return the tokenizer of a new run. A resumed run takes the one in its checkpoint."""
    return tokenizer
