"""Checking that a checkpoint fits the model, languages and dictionaries that it is used with."""

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.models.tuning import adapter_settings
from pipetrain.schema import KEYS, DataConfig, ModelConfig, Tag, fields_with
from pipetrain.schema.origin import HuggingFaceDetails


def check_same_model(
    stored: ModelConfig, wanted: ModelConfig, name: object, advice: str, tuning: bool = True
) -> None:
    """Refuse a model whose weights `wanted` cannot take. With `tuning`, adapters must match too."""
    if stored.origin.huggingface != wanted.origin.huggingface:
        other = _other_pretrained(stored.origin.huggingface, wanted.origin.huggingface)
        raise UserError(f"{name} holds another model: {other}.\n  {advice}")
    check_factory(stored, wanted, name, advice)

    ignored = {*fields_with(Tag.SAME_WEIGHTS), "pretrained", "freeze"}
    if stored.origin.is_decoder_only:  # These keys only mirror the decoder's.
        ignored.update(key for key in vars(stored) if key.startswith("encoder_"))
    if not tuning:
        ignored.update(fields_with(Tag.TUNING))
    if not (stored.lora_alpha or wanted.lora_alpha):  # By default it follows the rank.
        ignored.add("lora_alpha")
    if stored.encoder_learned_pos and not stored.origin.is_huggingface:
        ignored.remove("max_source_positions")
    if stored.decoder_learned_pos and not stored.origin.is_huggingface:
        ignored.remove("max_target_positions")
    there, here = _effective_settings(stored), _effective_settings(wanted)
    differences = [
        f"\n  {KEYS[f'model.{key}'].flags[0]} is {there[key]} there and {here[key]} here"
        for key in there
        if key not in ignored and there[key] != here[key]
    ]
    if differences:
        raise UserError(f"{name} holds another model:{''.join(differences)}\n  {advice}")


def _other_pretrained(stored: HuggingFaceDetails | None, wanted: HuggingFaceDetails | None) -> str:
    """Say how two models differ in what Hugging Face's configs give them."""
    if not (stored and wanted and stored.type == wanted.type):
        there, here = (each.type if each else "pipetrain's own" for each in (stored, wanted))
        return f"one of another type, {there} there and {here} here"
    fields = [field for field, value in vars(stored).items() if value != getattr(wanted, field)]
    return f"one with other settings ({', '.join(fields).replace('_', ' ')})"


def _effective_settings(model: ModelConfig) -> dict[str, object]:
    """Return the model's fields, with the values that other fields imply filled in."""
    is_tied = model.share_decoder_input_output_embed or model.share_all_embeddings
    return {**vars(model), **adapter_settings(model), "share_decoder_input_output_embed": is_tied}


def check_direction(tokenizer: Tokenizer, data: DataConfig, name: object, advice: str) -> None:
    """Refuse -s and -t if the model translates between other languages."""
    source, target = tokenizer.source_lang, tokenizer.target_lang
    asked = data.source_lang or source, data.target_lang or target
    has_direction = source or target  # A model from the hub has none yet.
    if has_direction and asked != (source, target):
        raise UserError(
            f"found -s {asked[0]} -t {asked[1]}, but {name} translates {source} to {target}. "
            + advice
        )


def check_same_direction(
    checkpoint: Checkpoint, name: str, other: Tokenizer | DataConfig, other_name: str, advice: str
) -> None:
    """Refuse to use two models together if they are known to translate in other directions."""
    tokenizer = checkpoint.tokenizer
    sides = tokenizer or checkpoint.config.data, other
    directions = [f"{side.source_lang} to {side.target_lang}" for side in sides]
    known = all(side.source_lang and side.target_lang for side in sides)
    if known and directions[0] != directions[1] and not (tokenizer and tokenizer.is_multilingual):
        raise UserError(
            f"{name} translates {directions[0]}, but {other_name} translates {directions[1]}. "
            + advice
        )


def check_factory(stored: ModelConfig, wanted: ModelConfig, name: object, advice: str) -> None:
    """Refuse to load a factory's model without a factory, or any other model with one."""
    if stored.origin.is_custom and not wanted.origin.is_custom:
        raise UserError(
            f"{name} was built by the function {stored.factory!r}, and a checkpoint never imports "
            "code by itself.\n  If you trust that code, name it with --model-factory."
        )
    if wanted.origin.is_custom and not stored.origin.is_custom:
        raise UserError(
            f"{name} is pipetrain's own transformer, not a model from --model-factory. {advice}"
        )


def vocabulary_sizes(checkpoint: Checkpoint) -> tuple[int, int]:
    """Return the sizes of the source and target vocabularies, as the weights show them."""
    specs = checkpoint.tensors.specs
    source = specs.get("model/source_embedding.weight") or specs["model/target_embedding.weight"]
    return source.shape[0], specs.get("model/target_embedding.weight", source).shape[0]


def check_dictionaries(checkpoint: Checkpoint, tokenizer: Tokenizer, name: object) -> None:
    """Refuse dictionaries of other sizes than a fairseq model's embeddings."""
    sizes = vocabulary_sizes(checkpoint)
    in_data = tokenizer.vocabulary.source.size, tokenizer.vocabulary.target.size
    if in_data != sizes:
        raise UserError(
            f"{name} was trained with dictionaries of {sizes[0]:,} and {sizes[1]:,} entries, "
            f"but DATA has {in_data[0]:,} ({tokenizer.source_lang}) and {in_data[1]:,} "
            f"({tokenizer.target_lang}). Give the folder that the model was trained on."
        )
