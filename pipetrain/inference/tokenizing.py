"""The tokenizer with which a stored model reads and writes text."""

from dataclasses import replace

from pipetrain.checkpoints.fit import check_dictionaries, check_direction
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.opening import read_tokenizer
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.inference.settings import source_language
from pipetrain.schema import DataConfig


def tokenizer_for(checkpoint: Checkpoint, data: DataConfig, name: str) -> Tokenizer:
    """The model's own, as the flags set it up. A fairseq model's is that of DATA."""
    if own := checkpoint.tokenizer:
        if not own.is_multilingual:
            check_direction(own, data, name, "Leave the flags out.")
        source = source_language(data, checkpoint.config.data) or own.source_lang
        return own.with_languages(source, data.target_lang or own.target_lang).with_flags(data)
    if not data.path:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data. "
            "Give DATA: the folder that has its dict.*.txt files."
        )
    if not (data.source_lang or data.target_lang):
        stored = checkpoint.config.data
        data = replace(data, source_lang=stored.source_lang, target_lang=stored.target_lang)
    tokenizer = read_tokenizer(data)
    check_dictionaries(checkpoint, tokenizer, name)
    return tokenizer
