"""Opening a Hugging Face model, which may be a base with an adapter, or an export of ours."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.interop.huggingface.adapter import PeftAdapter, find_base
from pipetrain.interop.huggingface.checkpoint import read_huggingface, read_outline
from pipetrain.interop.huggingface.repository import (
    ADAPTER_CONFIG,
    Repository,
    is_huggingface,
    open_repository,
)
from pipetrain.interop.huggingface.source_prefix import remove_prefix
from pipetrain.interop.huggingface.weights import open_weights
from pipetrain.schema import Config, DataConfig
from pipetrain.system.home import expand_home


def open_pretrained(name: str, with_weights: bool, data: DataConfig | None) -> Checkpoint:
    """Read a model, with its adapter merged if it has one. `data` picks the model's task."""
    repository = open_repository(name)
    if adapter := _open_adapter(repository):
        files, read_weights = adapter.files(), adapter.weights
    else:
        files, read_weights = repository, partial(open_weights, repository)
    files, prefix = remove_prefix(files)
    checkpoint = read_huggingface(files, read_weights if with_weights else None, data)
    tokenizer = checkpoint.tokenizer
    if not isinstance(tokenizer, PretrainedTokenizer):
        return checkpoint
    # An export has its prefix by default, unless the languages choose among its tasks or tags.
    has_languages = data and (data.source_lang or data.target_lang or data.corpora)
    if prefix and not (prefix.tasks and (has_languages or tokenizer.is_multilingual)):
        checkpoint.tokenizer = replace(tokenizer, prefix=prefix.text)
    return checkpoint


def pretrained_outline(name: str, data: DataConfig | None) -> tuple[Config, Vocabulary]:
    """Read a model's settings and sizes, without its tokenizer or the base model's weights."""
    repository = open_repository(name)
    adapter = _open_adapter(repository)
    return read_outline(adapter.files(with_tokenizer=False) if adapter else repository, data)


def is_stored_in_bf16(name: str) -> bool:
    """Return whether the name is a plain Hugging Face model whose config says that it is."""
    if not is_huggingface(name) or _open_adapter(repository := open_repository(name)):
        return False
    config = repository.read_json("config.json") or {}
    return config.get("dtype", config.get("torch_dtype")) == "bfloat16"


def base_folder(folder: Path) -> Path | None:
    """Return the folder of the model that an adapter in `folder` adapts, if there is one."""
    repository = Repository(str(folder))
    if (config := repository.read_json(ADAPTER_CONFIG)) is None:
        return None
    base = expand_home(find_base(repository, config).name)
    return base if base.is_dir() else None


def _open_adapter(repository: Repository) -> PeftAdapter | None:
    """Return the repository's PEFT adapter, or None if it holds a plain model."""
    repository.find("config.json")  # This pins the hub's commit, whose absent files are cached.
    return PeftAdapter(repository) if repository.find(ADAPTER_CONFIG) else None
