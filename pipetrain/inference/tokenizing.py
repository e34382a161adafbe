"""The tokenizer with which a stored model reads and writes text."""

from dataclasses import replace

from pipetrain.checkpoints.fit import check_dictionaries, check_direction
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.opening import read_tokenizer
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.languages import same_language
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.errors import UserError
from pipetrain.inference.settings import source_language
from pipetrain.schema import DataConfig


def tokenizer_for(checkpoint: Checkpoint, data: DataConfig, name: str) -> Tokenizer:
    """Return the model's tokenizer, as the flags set it up. A fairseq model's is that of DATA."""
    if tokenizer := checkpoint.tokenizer:
        check_languages(tokenizer, data, name)
        data = _spelled_as_trained(tokenizer, data)
        source = source_language(data, checkpoint.config.data) or tokenizer.source_lang
        target = data.target_lang or tokenizer.target_lang
        return tokenizer.with_languages(source, target).with_flags(data)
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


def check_languages(tokenizer: Tokenizer, data: DataConfig, name: str) -> None:
    """Refuse -s and -t if the model was trained in one other direction."""
    is_instructed = isinstance(tokenizer, PretrainedTokenizer) and data.source_prefix is not None
    if not (tokenizer.is_multilingual or is_instructed):
        check_direction(
            tokenizer, _spelled_as_trained(tokenizer, data), name, "Leave the flags out."
        )


def _spelled_as_trained(tokenizer: Tokenizer, data: DataConfig) -> DataConfig:
    """Turn `-t deu` into `-t de` for a model that was trained with `-t de`."""
    if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.is_multilingual:
        return data

    def spelled(asked: str | None, trained: str) -> str | None:
        if not (asked and trained) or asked in (tokenizer.source_lang, tokenizer.target_lang):
            return asked
        return trained if same_language(asked, trained) else asked

    return replace(
        data,
        source_lang=spelled(data.source_lang, tokenizer.source_lang),
        target_lang=spelled(data.target_lang, tokenizer.target_lang),
    )
