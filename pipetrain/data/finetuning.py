"""Adapts a model's tokenizer to the text that the model is to be fine-tuned on."""

from pipetrain.data.opening import prepared_tokenizer
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Tokenizer, TrainingText
from pipetrain.data.training_data import folder_configs, training_folders
from pipetrain.schema import DataConfig


def adapt_tokenizer(tokenizer: Tokenizer | None, data: DataConfig) -> Tokenizer | None:
    """Adapt the tokenizer to a new run's training text. A resumed run keeps its checkpoint's."""
    # The ids of a prepared folder are fixed, and so is the vocabulary that they belong to.
    if tokenizer is None or any(
        prepared_tokenizer(corpus, tokenizer) for corpus in folder_configs(data)
    ):
        return tokenizer
    folders = training_folders(data, tokenizer)
    texts = [
        TrainingText(folder.direction, read_lines(text.source), read_lines(text.target))
        for folder in folders
        for text in map(folder.text, folder.shards)
    ]
    texts += [
        TrainingText(folder.direction[::-1], read_lines(text.target), read_lines(text.source))
        for folder in folders
        if folder.both_ways
        for text in map(folder.text, folder.shards)
    ]
    return tokenizer.adapt_to_texts(texts, data)
