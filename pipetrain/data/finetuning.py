"""Adapts a model's tokenizer to the text that the model is to be fine-tuned on."""

from pipetrain.data.opening import direction_of, stored_vocabulary, text_of
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Tokenizer, TrainingText
from pipetrain.data.training_data import folders, shard_names
from pipetrain.schema import DataConfig


def for_finetuning(tokenizer: Tokenizer | None, data: DataConfig) -> Tokenizer | None:
    """Adapt the tokenizer to a new run's training text. A resumed run keeps its checkpoint's."""
    # The ids of a prepared folder are fixed, and so is the vocabulary that they belong to.
    if tokenizer is None or any(stored_vocabulary(corpus, tokenizer) for corpus in folders(data)):
        return tokenizer
    texts = []
    for corpus in folders(data):
        direction = direction_of(corpus, None if data.corpora else tokenizer)
        for name in shard_names(corpus, direction):
            text = text_of(corpus, name, direction)
            texts.append(TrainingText(direction, read_lines(text.source), read_lines(text.target)))
    return tokenizer.adapted_to(texts, data)
