"""Where a model's architecture comes from: pipetrain, Hugging Face or a user's factory."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from pipetrain.errors import UserError
from pipetrain.schema.json_values import changed_fields_as_json, parse_fields

DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "hunyuan_v1_dense")
MODEL_TYPES = ("t5", "mt5", "bart", "mbart", "marian", "m2m_100", *DECODER_TYPES)
"""The values of transformers' `model_type` that pipetrain can build."""


@dataclass(frozen=True)
class HuggingFaceDetails:
    """The facts of a Hugging Face model that have no key. `model.pretrained` holds them as JSON."""

    type: str
    tied_inputs: bool = False
    """The two embeddings are one weight, even if the output is another."""
    positions: int = 0
    """The most positions that the model can tell apart; 0 for any number."""

    # T5 and the decoder-only models have these.
    head_width: int = 0
    norm_eps: float = 1e-5

    # Only T5 has these.
    gated: bool = False
    buckets: int = 0
    max_distance: int = 0
    scaled_output: bool = False

    # Only the decoder-only models have these.
    key_value_heads: int = 0
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: dict[str, Any] = field(default_factory=dict)
    """The `rope_parameters` of transformers."""
    window: int = 0
    windowed_layers: list[int] = field(default_factory=list)
    windowed_rope: dict[str, Any] = field(default_factory=dict)
    """Those of the windowed layers, if they have their own."""
    query_scalar: float = 0.0
    """Attention divides its scores by the root of this, if it is given, and not of `head_width`."""
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    fixed_row: int = -1
    """The config's pad token, whose embedding gets no gradient as an input; -1 for none."""
    wrapped: bool = False
    """The model was the text part of a `gemma3`, which names its weights otherwise."""

    # No flag sets these rules of the model's beam search.
    early_stopping: str = "false"
    forces_end: bool = False
    banned: list[int] = field(default_factory=list)
    renormalizes: bool = False

    @property
    def is_t5(self) -> bool:
        """Return whether the model is a T5 or an mT5."""
        return self.type in ("t5", "mt5")

    @property
    def is_decoder_only(self) -> bool:
        """Return whether the model has no encoder, and reads its source in a prompt."""
        return self.type in DECODER_TYPES

    def to_json(self) -> str:
        """Return the value for `model.pretrained`, which leaves out the defaults."""
        return changed_fields_as_json(self, HuggingFaceDetails(""))

    @classmethod
    @cache
    def parse(cls, text: str) -> Self:
        """Read what `to_json` wrote, and refuse anything else."""
        if details := parse_fields(text, cls(""), lambda parsed: parsed.type in MODEL_TYPES):
            return details
        raise UserError(
            f"model.pretrained is {text}, which pipetrain did not write. Leave the key out: "
            "--finetune-from-model sets it."
        )


@dataclass(frozen=True)
class Origin:
    """The source of a model's architecture. With neither field set, that is pipetrain itself."""

    huggingface: HuggingFaceDetails | None = None
    factory: str | None = None
    """The `module:function` that returns a user's own blocks."""

    @property
    def is_huggingface(self) -> bool:
        """Return whether the model is from Hugging Face, or was fine-tuned from such a model."""
        return self.huggingface is not None

    @property
    def is_custom(self) -> bool:
        """Return whether a user's factory builds the model."""
        return self.factory is not None

    @property
    def is_t5(self) -> bool:
        """Return whether the model is a T5 or an mT5."""
        return self.huggingface is not None and self.huggingface.is_t5

    @property
    def is_decoder_only(self) -> bool:
        """Return whether the model has no encoder, and reads its source in a prompt."""
        return self.huggingface is not None and self.huggingface.is_decoder_only

    @property
    def model_type(self) -> str | None:
        """Return transformers' `model_type`, such as "marian", or None for any other origin."""
        return self.huggingface.type if self.huggingface else None
