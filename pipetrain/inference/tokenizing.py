"""The tokenizer with which a stored model reads and writes text."""

from dataclasses import replace

from pipetrain.checkpoints.compatibility import check_dictionaries, check_direction
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.opening import read_tokenizer
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.languages import same_language
from pipetrain.errors import UserError
from pipetrain.inference.run_defaults import (
    complete_prefix,
    complete_reverse_direction,
    warn_of_lost_reverse,
)
from pipetrain.inference.settings import source_language
from pipetrain.schema import DataConfig, ModelConfig


def resolve_tokenizer(checkpoint: Checkpoint, data: DataConfig, name: str) -> Tokenizer:
    """Return the model's tokenizer, as the flags set it up. A fairseq model's is that of DATA."""
    if checkpoint.is_from_fairseq:
        return _fairseq_tokenizer(checkpoint, data, name)
    tokenizer = checkpoint.tokenizer
    assert tokenizer is not None
    data = complete_reverse_direction(checkpoint, data)
    check_languages(tokenizer, data, name)
    data = _respell_languages(tokenizer, data)
    source = source_language(data, checkpoint.config.data) or tokenizer.source_lang
    target = data.target_lang or tokenizer.target_lang
    warn_of_lost_reverse(checkpoint, (source, target), name)
    data = complete_prefix(checkpoint, data, (source, target))
    return tokenizer.with_languages(source, target).with_flags(data)


def _fairseq_tokenizer(checkpoint: Checkpoint, data: DataConfig, name: str) -> Tokenizer:
    """Return the tokenizer of DATA's dictionaries, if those fit the model."""
    if not data.path:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data. "
            "Give DATA: the folder that has its dict.*.txt files."
        )
    check_not_swapped(checkpoint, data, name)
    if not (data.source_lang or data.target_lang):
        stored = checkpoint.config.data
        data = replace(data, source_lang=stored.source_lang, target_lang=stored.target_lang)
    tokenizer = read_tokenizer(data)
    check_dictionaries(checkpoint, tokenizer, name)
    return tokenizer


def check_languages(tokenizer: Tokenizer, data: DataConfig, name: str) -> None:
    """Refuse -s and -t if the model was trained on other languages, and cannot be told of these."""
    data = _respell_languages(tokenizer, data)
    if tokenizer.prefix_chooses_direction and data.source_prefix is not None:
        return
    if tokenizer.prompt is not None and data.prompt is not None:
        return
    if tokenizer.is_multilingual:
        tokenizer.check_serves((data.source_lang or "", data.target_lang or ""), name)
    else:
        check_direction(tokenizer, data, name, "Leave the flags out.")


def check_room_for_text(tokenizer: Tokenizer, model: ModelConfig) -> None:
    """Refuse a prompt that fills all the positions of a source by itself."""
    if (length := tokenizer.vocabulary.source.prompt_length) >= model.max_source_positions:
        raise UserError(
            f"the prompt and the chat template have {length:,} tokens, which leaves no room for a "
            f"source within {model.max_source_positions:,}. Shorten --prompt, or train with a "
            "higher --max-source-positions."
        )


def check_not_swapped(checkpoint: Checkpoint, data: DataConfig, name: str) -> None:
    """Refuse -s and -t that reverse the direction which a fairseq model names."""
    stored = checkpoint.config.data
    source, target = stored.source_lang, stored.target_lang
    if source != target and (data.source_lang, data.target_lang) == (target, source):
        raise UserError(
            f"found -s {target} -t {source}, but {name} translates {source} to {target}. "
            "Leave the flags out."
        )


def _respell_languages(tokenizer: Tokenizer, data: DataConfig) -> DataConfig:
    """Turn `-t deu` into `-t de` for a model that was trained with `-t de`."""
    trained = [lang for lang in tokenizer.trained_languages if lang]

    def respell(asked: str | None) -> str | None:
        """Return training's spelling of the language, or else `asked` itself."""
        if not asked or asked in trained:
            return asked
        return next((lang for lang in trained if same_language(asked, lang)), asked)

    return replace(
        data, source_lang=respell(data.source_lang), target_lang=respell(data.target_lang)
    )
