"""Adapts a model's tokenizer to the text that the model is to be fine-tuned on."""

from pipetrain.data.opening import stored_vocabulary
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Tokenizer, TrainingText
from pipetrain.data.training_data import folders, training_folders
from pipetrain.schema import DataConfig


def for_finetuning(tokenizer: Tokenizer | None, data: DataConfig) -> Tokenizer | None:
    """Adapt the tokenizer to a new run's training text. A resumed run keeps its checkpoint's."""
    # The ids of a prepared folder are fixed, and so is the vocabulary that they belong to.
    if tokenizer is None or any(stored_vocabulary(corpus, tokenizer) for corpus in folders(data)):
        return tokenizer
    texts = [
        TrainingText(folder.direction, read_lines(text.source), read_lines(text.target))
        for folder in training_folders(data, tokenizer)
        for text in map(folder.text, folder.shards)
    ]
    return tokenizer.adapted_to(texts, data)
