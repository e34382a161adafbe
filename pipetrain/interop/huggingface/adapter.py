"""Opening a PEFT LoRA adapter as a model: its settings, its base and the files it overrides."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.data.tokenizers import decoder_only, pretrained
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.adapter_weights import merge_peft_adapter, needed_table_sizes
from pipetrain.interop.huggingface.checkpoint import read_huggingface
from pipetrain.interop.huggingface.decoder_config import WRAPPER
from pipetrain.interop.huggingface.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_WEIGHTS,
    HubRepository,
    Overlay,
    Repository,
    Subfolder,
)
from pipetrain.interop.huggingface.weights import open_weights
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema.origin import DECODER_TYPES
from pipetrain.system.home import expand_home

BASE = "base"
"""The folder in which an exported adapter carries its base."""

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # The hub's oldest models have no owner.
_TOKENIZER_FILES = sorted(
    {*pretrained.TOKENIZER_FILES, *decoder_only.TOKENIZER_FILES}
    - {"config.json", "generation_config.json"}
)
_SETTINGS_ONLY = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *decoder_only.TEMPLATE_FILES,
)

# A known field is applied, or shows in the adapter's tensors, or only guides training.
_KNOWN = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "bias", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    "merge_weights",
}
# The other ways to start an adapter, such as PiSSA, change the base's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_ADVICE = "Merge it into its base with PEFT's merge_and_unload(), and name the saved model."


class PeftAdapter:
    """Opens an adapter with its base, and refuses whatever pipetrain does not implement."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._config = repository.read_json(ADAPTER_CONFIG) or {}
        _check_is_lora(repository.name, self._config)
        self._base = find_base(repository, self._config)
        if not self._base.find("config.json"):
            raise UserError(
                f"{repository.name} is a LoRA adapter for {self._base.name}, which has no "
                f"config.json. Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        if self._base is not repository and self._base.find(ADAPTER_CONFIG):
            raise UserError(
                f"the adapter {repository.name} is for {self._base.name}, which has an adapter "
                f"too. {_ADVICE}"
            )
        base_config = self._base.read_json("config.json") or {}
        _check_task(repository.name, self._config, base_config.get("model_type"))
        self._tensors = open_weights(repository, ADAPTER_WEIGHTS)
        with self._report_misfit():
            self._sizes = needed_table_sizes(self._tensors, self._config, base_config)

    def files(self, with_tokenizer: bool = True) -> Repository:
        """Return the configs and the tokenizer of the adapted model."""
        files = self._base_files(with_tokenizer)
        if not self._sizes:
            return files
        config = files.read_json("config.json") or {}
        if config.get("model_type") == WRAPPER:
            size = {"vocab_size": self._sizes["vocab_size"]}
            config["text_config"] = (config.get("text_config") or {}) | size
        config |= {field: size for field, size in self._sizes.items() if field in config}
        return Overlay(files, {"config.json": json.dumps(config, indent=2).encode()})

    def weights(self) -> TensorSource:
        """Return the adapted model's tensors, under the names of transformers."""
        read_base = partial(open_weights, self._base)
        base = read_huggingface(self._base_files(with_tokenizer=True), read_base)
        with self._report_misfit():
            return merge_peft_adapter(base, self._tensors, self._config, self._sizes)

    @contextmanager
    def _report_misfit(self) -> Iterator[None]:
        """Turn a LookupError into the message that the adapter does not fit its base."""
        try:
            yield
        except LookupError as error:
            raise UserError(
                f"the adapter {self._repository.name} does not fit {self._base.name}: it "
                f"{error.args[0]}. Check its base_model_name_or_path. {_ADVICE}"
            ) from None

    def _base_files(self, with_tokenizer: bool) -> Repository:
        """Return the base's files, with the adapter's tokenizer and search if it has them."""
        adapter, replaced = self._repository, dict[str, bytes | None]()
        if with_tokenizer:
            tokenizer = {file: adapter.read(file) for file in _TOKENIZER_FILES}
            if any(content for file, content in tokenizer.items() if file not in _SETTINGS_ONLY):
                replaced = tokenizer
        if search := adapter.read("generation_config.json"):
            replaced["generation_config.json"] = search
        return Overlay(self._base, replaced, adapter.name)


def find_base(adapter: Repository, config: dict[str, Any]) -> Repository:
    """Return the model that is saved beside the adapter, or else the one that it names."""
    is_local = not isinstance(adapter, HubRepository)
    weights = [*MODEL_WEIGHTS, *(f"{file}.index.json" for file in MODEL_WEIGHTS)]
    if is_local and adapter.find("config.json") and any(map(adapter.find, weights)):
        return adapter
    name = config.get("base_model_name_or_path")
    name = name if isinstance(name, str) else ""
    if Path(name).name == BASE and adapter.find(f"{BASE}/config.json"):
        return Subfolder(adapter, BASE)  # Wherever the export has been moved.
    if name and expand_home(name).is_dir():
        return Repository(name)
    if _REPO_ID.fullmatch(name):
        return HubRepository(name, config.get("revision"))
    raise UserError(
        f"{adapter.name} is a LoRA adapter for the model {name!r}, which is neither a folder "
        f"nor a name on the hub. Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
    )


def _check_task(name: str, config: dict[str, Any], model_type: object) -> None:
    """Raise unless the adapter is for generating text, in the way that its base does."""
    expected = "CAUSAL_LM" if model_type in (*DECODER_TYPES, WRAPPER) else "SEQ_2_SEQ_LM"
    if (task := config.get("task_type")) not in (None, expected):
        raise UserError(
            f"the adapter {name} has task_type = {task}, but one that translates with a "
            f"{model_type} has {expected}. Name an adapter that was trained to generate text."
        )


def _check_is_lora(name: str, config: dict[str, Any]) -> None:
    """Raise unless the adapter is a LoRA with only settings that pipetrain implements."""
    if (kind := config.get("peft_type")) != "LORA":
        raise UserError(
            f"{name} is a PEFT adapter of the type {kind}, but pipetrain reads only LORA. "
            f"If that type can be merged: {_ADVICE}"
        )
    unknown = {key: value for key, value in config.items() if value and key not in _KNOWN}
    if unknown.get("init_lora_weights", True) in _PLAIN_INITS:
        unknown.pop("init_lora_weights", None)
    if unknown:
        fields = ", ".join(f"{key} = {str(value)[:60]}" for key, value in unknown.items())
        raise UserError(
            f"the adapter {name} has {fields}, which pipetrain does not implement. {_ADVICE}"
        )
