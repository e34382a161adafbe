"""Decides whether a run's vocabulary allows the augmentations that its settings ask for."""

from collections.abc import Collection
from dataclasses import replace

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import Config


def with_possible_augmenting(
    config: Config, given: Collection[str], tokenizer: Tokenizer
) -> Config:
    """Refuse a given augmentation that cannot work, and switch off one that is only a default."""
    data = config.data
    if data.augment_case and tokenizer.lowercases:
        if "data.augment_case" in given:
            raise UserError(
                "found --augment-case, but this vocabulary puts all text in lower case, so a "
                "model reads any case already. Leave the flag out."
            )
        data = replace(data, augment_case=0.0)
    if data.subword_dropout and not all(tokenizer.splitters()):
        if "data.subword_dropout" in given:
            advice = "Leave the flag out."
            if tokenizer.subword_method == "none":
                advice = "Add the --bpe-codes or --sentencepiece-model that split its text."
            raise UserError(
                "--subword-dropout needs a BPE or unigram model to split tokens with, but this "
                f"vocabulary has none. {advice}"
            )
        data = replace(data, subword_dropout=0.0)
    return replace(config, data=data)
