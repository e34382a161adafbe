"""Reading the fields of a Hugging Face config, and refusing those that are not implemented."""

import copy
from typing import Any

from pipetrain.errors import UserError
from pipetrain.system.extras import import_extra

ACTIVATIONS = {
    **{"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "swish": "swish", "silu": "swish"},
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"], "gelu_accurate"
    ),
    **{"relu2": "relu_squared", "tanh": "tanh", "linear": "linear"},
}


def parse_config(name: str, raw: dict[str, Any]) -> Any:
    """Return transformers' config for these fields, which has its class's defaults."""
    transformers = import_extra("transformers", "huggingface")
    try:
        return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))
    except Exception as error:
        raise UserError(f"transformers refuses the config of {name}: {error}") from None


def activation(name: str, field: str, theirs: str) -> str:
    """Return our name for an activation of transformers, or refuse it."""
    if theirs not in ACTIVATIONS:
        refuse_fields(name, {field: theirs})
    return ACTIVATIONS[theirs]


def refuse_fields(name: str, fields: dict[str, Any]) -> None:
    """Raise if there are `fields`, which are settings that pipetrain does not implement."""
    if fields:
        shown = ", ".join(f"{field} = {str(value)[:60]}" for field, value in fields.items())
        raise UserError(
            f"the config of {name} has {shown}, which would change its results and which pipetrain "
            "does not implement. If you can do without that, remove it from a copy of the model."
        )
