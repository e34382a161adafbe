"""Reading the nested model settings that fairseq-hydra-train stores: `encoder: {layers: 6}`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pipetrain.schema import ModelConfig

_SIDES = ("encoder", "decoder")
_SIDE_KEYS = {
    *("layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before"),
    *("learned_pos", "layerdrop", "layers_to_keep", "embed_path", "input_dim", "output_dim"),
}
# A harmless setting leaves what the weights compute alone, or shows in the weights' names.
_HARMLESS = {
    *("_name", "relu_dropout", "export", "min_params_to_wrap", "base_sublayers", "base_shuffle"),
    *("checkpoint_activations", "offload_activations"),
    *("adaptive_softmax_dropout", "adaptive_softmax_factor"),
    *("tie_adaptive_weights", "tie_adaptive_proj"),
    *("quant_noise_pq", "quant_noise_pq_block_size", "quant_noise_scalar"),
    *("pooler_activation_fn", "pooler_dropout", "spectral_norm_classification_head"),
}
_KNOWN = {
    *_HARMLESS,
    *(field.name for field in fields(ModelConfig)),
    *_SIDE_KEYS,
    *(f"{side}_{name}" for side in _SIDES for name in _SIDE_KEYS),
}


def flatten_model_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings under flat names. As in fairseq, a nested group hides its flat ones."""
    flat = dict(model)
    for group in (*_SIDES, "quant_noise"):
        if isinstance(flat.get(group), Mapping):
            nested = {name: value for name, value in flat.pop(group).items() if name != "_name"}
            flat = {name: v for name, v in flat.items() if not name.startswith(f"{group}_")}
        elif group in _SIDES:  # A name without a side counts for both.
            nested = {name: flat[name] for name in _SIDE_KEYS if flat.get(name) is not None}
        else:
            continue
        flat |= {f"{group}_{name}": value for name, value in nested.items()}
    return flat


def unknown_settings(model: Any) -> list[str]:
    """List the settings of a nested model group that are turned on and unknown to pipetrain."""
    if not isinstance(model, Mapping) or "save_dir" in model:  # A copy of the whole command line.
        return []
    return [
        f"model.{name}={value}"
        for name, value in flatten_model_settings(model).items()
        if value and name not in _KNOWN
    ]
