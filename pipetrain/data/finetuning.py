"""Adapts a model's tokenizer to the text that the model is to be fine-tuned on."""

from dataclasses import replace

from pipetrain.data.corpus_prefixes import has_corpus_prefixes
from pipetrain.data.folders import folder_configs, folder_prefixes, training_folders
from pipetrain.data.opening import prepared_tokenizer
from pipetrain.data.text import FileLines
from pipetrain.data.tokenizers.interface import Tokenizer, TrainingText, may_add_characters
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig


def adapt_tokenizer(tokenizer: Tokenizer | None, data: DataConfig) -> Tokenizer | None:
    """Adapt the tokenizer to a new run's training text. A resumed run keeps its checkpoint's."""
    # The ids of a prepared folder are fixed, and so is the vocabulary that they belong to.
    if tokenizer is None or any(
        prepared_tokenizer(corpus, tokenizer) for corpus in folder_configs(data)
    ):
        if data.new_subwords:
            raise UserError(
                "--new-subwords needs text to learn from, and a model with its own tokeniser, but "
                "DATA is prepared or the model is fairseq's. Give the text, or leave the flag out."
            )
        return tokenizer
    folders = training_folders(data, tokenizer)
    texts = [
        TrainingText(folder.direction, FileLines(text.source), FileLines(text.target))
        for folder in folders
        for text in map(folder.text, folder.shards)
    ]
    texts += [
        TrainingText(folder.direction[::-1], FileLines(text.target), FileLines(text.source))
        for folder in folders
        if folder.both_ways
        for text in map(folder.text, folder.shards)
    ]
    if data.both_directions or has_corpus_prefixes(data):
        prefixes, data = folder_prefixes(folders), replace(data, source_prefix=None)
        texts += [TrainingText(direction, [prefix], []) for direction, prefix in prefixes if prefix]
        tokenizer = tokenizer.adapt_to_prefixes(prefixes, may_add_characters(data))
    return tokenizer.adapt_to_texts(texts, data)


def refuse_new_subwords(data: DataConfig) -> None:
    """Refuse --new-subwords for a run that starts from no model."""
    if data.new_subwords:
        raise UserError(
            "--new-subwords adds to the vocabulary of a model. Add --finetune-from-model, or give "
            "the size of a new vocabulary with --vocab-size."
        )
