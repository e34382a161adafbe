"""Normalising the parameter names of every kind of fairseq checkpoint to a plain 0.12 model's."""

import re
from collections.abc import Iterable

from pipetrain.schema import ModelConfig

_BUFFER = re.compile(r"\.(version|embed_positions\.(_float_tensor|weights))$")
_PIPELINED = re.compile(r"model\.partitions\.(\d+\.\d+)\.(.+)")
_NUMBERED_NORM = re.compile(r"(encoder|decoder)(\.layers\.\d+\.)layer_norms\.(\d)")
_NORMS = {
    "encoder": ("self_attn_layer_norm", "final_layer_norm"),
    "decoder": ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
}


def parameter_names(keys: Iterable[str], model: ModelConfig) -> dict[str, str]:
    """Map each parameter's key to its plain name, in the order that the optimiser numbers them.

    The order is that of the keys, less the buffers and the later copies of a tied weight.
    """
    copies: tuple[str, ...] = ()
    if model.share_decoder_input_output_embed:
        copies += ("decoder.output_projection.",)
    if model.share_all_embeddings:
        copies += ("decoder.embed_tokens.",)
    keys = list(keys)
    names = {
        key: _current_name(name)
        for key, name in zip(keys, _remove_partitions(keys, model), strict=True)
        if not _BUFFER.search(key)
    }
    return {key: name for key, name in names.items() if not name.startswith(copies)}


def _remove_partitions(keys: list[str], model: ModelConfig) -> list[str]:
    """Rename a pipelined model's keys to a plain model's. Any other model's keys stay the same."""
    matches = [match for key in keys if (match := _PIPELINED.fullmatch(key))]
    # fairscale numbers blocks through the model and torch within a stage, so go by their order.
    places = list(dict.fromkeys(match[1] for match in matches))
    blocks = [
        "encoder",
        *(f"encoder.layers.{i}" for i in range(model.encoder_layers)),
        *(["encoder"] if model.encoder_normalize_before else []),
        "decoder",
        *(f"decoder.layers.{i}" for i in range(model.decoder_layers)),
        "decoder",
    ]
    if len(matches) != len(keys) or len(places) != len(blocks):
        return keys
    prefixes = dict(zip(places, blocks, strict=True))
    names = []
    for match in matches:
        place, name = match.groups()
        if place == places[-1]:  # The output block calls its matrix embed_tokens, tied or not.
            name = re.sub(r"^embed_tokens.*", "output_projection.weight", name)
        names.append(f"{prefixes[place]}.{name}")
    return names


def _current_name(name: str) -> str:
    """Return release 0.12's name for a parameter that older releases called otherwise."""
    if name == "decoder.embed_out":
        return "decoder.output_projection.weight"
    return _NUMBERED_NORM.sub(lambda old: old[1] + old[2] + _NORMS[old[1]][int(old[3])], name)
