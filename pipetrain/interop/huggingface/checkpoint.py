"""Reading a Hugging Face model as a pipetrain checkpoint."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.data.tokenizers import decoder_only
from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer, DecoderTokens
from pipetrain.data.tokenizers.interface import SideVocabulary, Tokenizer, Vocabulary
from pipetrain.data.tokenizers.pretrained import TOKENIZER_FILES, ModelTokens, PretrainedTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.decoder_weights import convert_decoder_weights
from pipetrain.interop.huggingface.prompt_note import restore_prompt
from pipetrain.interop.huggingface.repository import Repository
from pipetrain.interop.huggingface.settings import read_settings
from pipetrain.interop.huggingface.weights import tensors_equal
from pipetrain.interop.weight_mapping import stack_weights
from pipetrain.models.families import family_of
from pipetrain.runtime.tensors import TensorSource, TensorSpec
from pipetrain.schema import Config, DataConfig, ModelConfig

_BIAS = "final_logits_bias"
# Files of older releases have these tensors, and transformers never reads them.
_UNUSED = re.compile(
    r"\.version$|\.embed_positions\.(weights|_float_tensor)$|EncDecAttention\.relative_attention_bias"
)
_VOCABULARIES = {
    *("tokenizer.json", "vocab.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
}


def read_outline(
    repository: Repository, data: DataConfig | None = None
) -> tuple[Config, Vocabulary]:
    """Return the model's Config and vocabulary sizes, from its configs alone."""
    config, tokens = _read_configs(repository, data)
    return config, _outline_vocabulary(tokens)


def read_huggingface(
    repository: Repository,
    read_weights: Callable[[], TensorSource] | None,
    data: DataConfig | None = None,
) -> Checkpoint:
    """Read a model's settings, tokenizer and weights.

    `read_weights` gives the tensors under the names of transformers. None leaves them out.
    """
    name = repository.name
    config, tokens = _read_configs(repository, data)
    tokenizer = _read_tokenizer(repository, tokens)
    tensors = TensorSource.of({})
    if read_weights:
        try:
            config.model, tensors = _convert_weights(read_weights(), config.model, tokens)
        except LookupError as error:
            raise UserError(
                f"{name} {error.args[0]}. Expected a model for generating text."
            ) from None
    return Checkpoint(config, tokenizer, Progress(), tensors)


def _read_tokenizer(repository: Repository, tokens: ModelTokens) -> Tokenizer:
    name = repository.name
    names = decoder_only.TOKENIZER_FILES if isinstance(tokens, DecoderTokens) else TOKENIZER_FILES
    files = tuple((file, content) for file in names if (content := repository.read(file)))
    if _VOCABULARIES.isdisjoint(dict(files)) and not _reads_bytes(repository):
        raise UserError(
            f"{name} has no tokeniser. Save the model's tokeniser into the same folder."
        )
    if "auto_map" in (repository.read_json("tokenizer_config.json") or {}):
        raise UserError(f"the tokeniser of {name} has its own code (auto_map), which is never run.")
    if isinstance(tokens, DecoderTokens):
        return restore_prompt(DecoderOnlyTokenizer(files, tokens), repository)
    return PretrainedTokenizer(files, tokens)


def _reads_bytes(repository: Repository) -> bool:
    """Return whether the model has ByT5's tokenizer, which needs no vocabulary file."""
    configs = (
        repository.read_json(file) or {} for file in ("tokenizer_config.json", "config.json")
    )
    return any(config.get("tokenizer_class") == "ByT5Tokenizer" for config in configs)


def _read_configs(repository: Repository, data: DataConfig | None) -> tuple[Config, ModelTokens]:
    if (raw := repository.read_json("config.json")) is None:
        raise UserError(f"{repository.name} has no config.json, so it is no model of transformers.")
    return read_settings(repository.name, raw, repository.read_json("generation_config.json"), data)


def _outline_vocabulary(tokens: ModelTokens) -> Vocabulary:
    """Return a vocabulary with the model's sizes and special tokens, made without a tokenizer."""
    source, target = (
        SideVocabulary(n, (), (tokens.end,)) for n in (tokens.source_rows, tokens.target_rows)
    )
    start = tokens.end if tokens.start is None else tokens.start
    vocabulary = Vocabulary(source, target, start, tokens.end, tokens.pad, tokens.pad)
    if isinstance(tokens, DecoderTokens):
        return replace(vocabulary, other_ends=tokens.other_ends)
    return vocabulary


def _convert_weights(
    stored: TensorSource, model: ModelConfig, tokens: ModelTokens
) -> tuple[ModelConfig, TensorSource]:
    """Return the stored tensors as ours, and the config with the ties that their values show."""
    details = model.origin.huggingface
    assert details
    if details.is_decoder_only:
        return convert_decoder_weights(stored, family_of(model)(model, _outline_vocabulary(tokens)))
    prefix = "" if details.is_t5 else "model."
    # A model that was saved without its head has no prefix.
    keys = {
        key if key.startswith(("lm_head.", _BIAS, prefix)) else prefix + key: key
        for key in stored.specs
        if not _UNUSED.search(key) and not (details.type == "marian" and "embed_positions" in key)
    }
    names = [
        f"{prefix}{name}.weight"
        for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
    ]
    shared, source, target, output = (keys.pop(name, None) for name in [*names, "lm_head.weight"])
    if not (source := source or shared or target or output):
        raise LookupError(f"lacks {names[0]}")
    tied_to_output = model.share_decoder_input_output_embed and not model.share_all_embeddings
    target = target or shared or (output if tied_to_output else None) or source
    output = output or target
    keys |= {names[1]: source, names[2]: target, "lm_head.weight": output}

    # As in transformers, weights that are stored with other values are never tied.
    may_tie = model.share_decoder_input_output_embed or details.is_t5
    inputs_tied = source == target or (
        (model.share_all_embeddings or details.is_t5) and tensors_equal(stored, source, target)
    )
    decoder_tied = target == output or (may_tie and tensors_equal(stored, target, output))
    model = replace(
        model,
        share_all_embeddings=inputs_tied and decoder_tied,
        share_decoder_input_output_embed=decoder_tied,
        pretrained=replace(details, tied_inputs=inputs_tied).to_json(),
    )
    family = family_of(model)(model, _outline_vocabulary(tokens))
    outline, their_names = family.outline(), family.weight_names()
    for ours in ("target_embedding.weight", "output.weight"):
        if ours not in outline:
            del keys[their_names[ours][0]]

    specs = {name: stored.specs[key] for name, key in keys.items()}
    if _BIAS in specs:
        specs[_BIAS] = TensorSpec((specs[_BIAS].size,), specs[_BIAS].dtype)
    theirs = TensorSource(specs, lambda name: stored.pieces(keys[name]))
    if "output.bias" in outline:
        theirs = TensorSource.of({_BIAS: torch.zeros(tokens.target_rows)}) | theirs
    return model, stack_weights(theirs, family)
