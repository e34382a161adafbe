"""Whether a checkpoint fits the model, the languages and the dictionaries that it is used with."""

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.models.tuning import adapter_settings
from pipetrain.schema import KEYS, DataConfig, ModelConfig
from pipetrain.schema.pretrained import Pretrained

DROPOUTS = (
    *("dropout", "attention_dropout", "activation_dropout"),
    *("encoder_layerdrop", "decoder_layerdrop"),
)
FREE_KEYS = {"arch", "factory", "max_source_positions", "max_target_positions", *DROPOUTS}
"""Weights mean the same whatever these are."""
TUNING_KEYS = {"freeze", "lora_rank", "lora_alpha", "lora_targets"}


def check_same_model(
    stored: ModelConfig, wanted: ModelConfig, name: object, advice: str, tuning: bool = True
) -> None:
    """With `tuning`, they must also have the same adapters."""
    free = FREE_KEYS | ({"freeze"} if tuning else TUNING_KEYS)
    for side, lengths in [("encoder", "max_source_positions"), ("decoder", "max_target_positions")]:
        if getattr(stored, f"{side}_learned_pos") and not stored.pretrained:
            free -= {lengths}

    def shape(model: ModelConfig) -> dict[str, object]:
        tied = model.share_decoder_input_output_embed or model.share_all_embeddings
        return {**vars(model), **adapter_settings(model), "share_decoder_input_output_embed": tied}

    if stored.pretrained != wanted.pretrained:
        kinds = [
            Pretrained.parse(m.pretrained).type if m.pretrained else "" for m in (stored, wanted)
        ]
        other = "one of another type" if kinds[0] != kinds[1] else "one with other settings"
        raise UserError(f"{name} holds another model: {other}.\n  {advice}")
    check_factory(stored, wanted, name, advice)
    there, here = shape(stored), shape(wanted)
    if not (stored.lora_alpha or wanted.lora_alpha):  # It follows the rank, which is compared.
        free |= {"lora_alpha"}
    differences = [
        f"\n  {KEYS[f'model.{key}'].flags[0]} is {there[key]} there and {here[key]} here"
        for key in there
        if key not in free and there[key] != here[key]
    ]
    if differences:
        raise UserError(f"{name} holds another model:{''.join(differences)}\n  {advice}")


def check_direction(tokenizer: Tokenizer, data: DataConfig, name: object, advice: str) -> None:
    own = tokenizer.source_lang, tokenizer.target_lang
    asked = data.source_lang or own[0], data.target_lang or own[1]
    if asked != own and any(own):  # A model from the hub has no direction yet.
        raise UserError(
            f"found -s {asked[0]} -t {asked[1]}, but {name} translates {own[0]} to {own[1]}. "
            + advice
        )


def check_same_direction(
    checkpoint: Checkpoint, name: str, other: Tokenizer | DataConfig, other_name: str, advice: str
) -> None:
    """Of two models that are used together, as far as their languages are known."""
    own = checkpoint.tokenizer
    sides = own or checkpoint.config.data, other
    ways = [f"{side.source_lang} to {side.target_lang}" for side in sides]
    known = all(side.source_lang and side.target_lang for side in sides)
    if known and ways[0] != ways[1] and not (own and own.is_multilingual):
        raise UserError(
            f"{name} translates {ways[0]}, but {other_name} translates {ways[1]}. {advice}"
        )


def check_factory(stored: ModelConfig, wanted: ModelConfig, name: object, advice: str) -> None:
    if stored.factory and not wanted.factory:
        raise UserError(
            f"{name} was built by the function {stored.factory!r}, and a checkpoint never imports "
            "code by itself.\n  If you trust that code, name it with --model-factory."
        )
    if wanted.factory and not stored.factory:
        raise UserError(
            f"{name} is pipetrain's own transformer, not a model from --model-factory. {advice}"
        )


def embedding_rows(checkpoint: Checkpoint) -> tuple[int, int]:
    specs = checkpoint.tensors.specs
    source = specs["model/source_embedding.weight"]
    return source.shape[0], specs.get("model/target_embedding.weight", source).shape[0]


def check_dictionaries(checkpoint: Checkpoint, tokenizer: Tokenizer, name: object) -> None:
    """A fairseq model has no dictionaries to compare, but its embeddings have their sizes."""
    sizes = embedding_rows(checkpoint)
    found = tokenizer.vocabulary.source.size, tokenizer.vocabulary.target.size
    if found != sizes:
        raise UserError(
            f"{name} was trained with dictionaries of {sizes[0]:,} and {sizes[1]:,} entries, "
            f"but DATA has {found[0]:,} ({tokenizer.source_lang}) and {found[1]:,} "
            f"({tokenizer.target_lang}). Give the folder that the model was trained on."
        )
