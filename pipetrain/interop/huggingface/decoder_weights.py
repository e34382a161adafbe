"""Reading the weights of a decoder-only model of transformers."""

import re
from dataclasses import replace

from pipetrain.interop.huggingface.weights import tensors_equal
from pipetrain.interop.weight_mapping import select_tensors, stack_weights
from pipetrain.models.family import Family
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import ModelConfig

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_UNUSED = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.|\.rotary_emb\.inv_freq$")
# What stands before a weight's name depends on the class and the release that saved it.
_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")


def text_model_name(stored: str) -> str | None:
    """Return a stored weight's name in a plain language model, or None if it has none there."""
    if _UNUSED.search(stored):
        return None
    name = _PREFIX.sub("", stored)
    return name if name.startswith("lm_head.") else f"model.{name}"


def convert_decoder_weights(
    stored: TensorSource, family: Family
) -> tuple[ModelConfig, TensorSource]:
    """Return the stored tensors as ours, and the config with the tie that their values show.

    A LookupError says what does not fit.
    """
    keys = {name: key for key in stored.specs if (name := text_model_name(key))}
    model = family.config
    if model.share_decoder_input_output_embed and (output := keys.pop(_OUTPUT, None)):
        embedding = keys.setdefault(_EMBEDDING, output)
        # As in transformers, weights that are stored with other values are never tied.
        if embedding != output and not tensors_equal(stored, embedding, output):
            keys[_OUTPUT], model = output, replace(model, share_decoder_input_output_embed=False)
    return model, stack_weights(select_tensors(stored, keys), replace(family, config=model))
