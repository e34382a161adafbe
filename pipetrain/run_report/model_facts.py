"""A model's languages, shape and origin, from its settings and its checkpoint's header."""

import json

from pipetrain.checkpoints.compatibility import vocabulary_sizes
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.models.families import family_of
from pipetrain.run_report.sources import Source
from pipetrain.schema import ModelConfig
from pipetrain.schema.paths import is_hidden


def directions(source: Source) -> list[Direction]:
    """Return the pairs of languages that the model has learned, as far as it records them."""
    data = source.config.data
    tokenizer = source.model.tokenizer if source.model else None
    if source.is_huggingface and isinstance(tokenizer, PretrainedTokenizer):
        return _published_directions(tokenizer)
    own = (tokenizer.source_lang, tokenizer.target_lang) if tokenizer else ("", "")
    source_lang, target_lang = data.source_lang or own[0], data.target_lang or own[1]
    pairs = [
        (corpus.get("source_lang") or source_lang, corpus.get("target_lang") or target_lang)
        for corpus in data.corpora or [{}]
    ]
    if data.both_directions:
        pairs += [(second, first) for first, second in pairs]
    return [pair for pair in dict.fromkeys(pairs) if all(pair)]


def describe_architecture(model: ModelConfig) -> str:
    """Return the kind of model, its depth and its width."""
    origin = model.origin
    if origin.is_custom:
        return f"built by {origin.factory}"
    layers = f"{model.encoder_layers}+{model.decoder_layers}"
    if origin.is_decoder_only:
        layers = str(model.decoder_layers)
    widths = [model.decoder_embed_dim]
    if not origin.is_decoder_only and model.encoder_embed_dim != model.decoder_embed_dim:
        widths.insert(0, model.encoder_embed_dim)
    kind = origin.model_type or "transformer"
    return f"{kind}, {layers} layers, width {'+'.join(map(str, widths))}"


def count_parameters(source: Source) -> int | None:
    """Return the number of weights, with adapters, and with a tied weight counted once."""
    if not source.model:
        return None
    specs, model = source.model.weights.specs, source.config.model
    if source.outline_vocabulary:
        specs = family_of(model)(model, source.outline_vocabulary).outline()
    # New rows are trained as copies of rows that their table has too.
    return sum(spec.size for name, spec in specs.items() if ".new_rows." not in name)


def count_tokens(source: Source) -> tuple[int, int] | None:
    """Return the sizes of the source's and the target's vocabulary."""
    if not source.model:
        return None
    if not source.model.tokenizer:
        return vocabulary_sizes(source.model)
    vocabulary = source.outline_vocabulary or source.model.tokenizer.vocabulary
    return vocabulary.source.size, vocabulary.target.size


def describe_origin(source: Source) -> str:
    """Say which tool made the model, and from what."""
    if source.is_huggingface:
        return "Hugging Face model"
    if source.is_fairseq:
        return "fairseq checkpoint"
    config = source.config
    progress = source.model.progress if source.model else None
    base = progress.base[0] if progress and progress.base else config.checkpoint.finetune_from_model
    steps = []
    if base:
        steps.append(f"fine-tuned from {_model_name(base)}")
    elif config.checkpoint.restore_file:
        steps.append(f"continued from {_model_name(config.checkpoint.restore_file)}")
    elif not (source.model and source.model.is_from_fairseq):
        is_pretrained = config.model.origin.is_huggingface
        steps.append("from a Hugging Face model" if is_pretrained else "trained from scratch")
    if config.model.lora_rank:
        steps.append(f"LoRA of rank {config.model.lora_rank}")
    if config.data.teacher:
        steps.append(f"distilled from {_model_name(config.data.teacher)}")
    if progress and progress.averaged:
        steps.insert(0, f"mean of {progress.averaged} checkpoints")
    return ", ".join(steps)


def _model_name(stored: str) -> str:
    """Return a stored model's name. A checkpoint that has left its run has no absolute paths."""
    return "a local model" if is_hidden(stored) else stored


def _published_directions(tokenizer: PretrainedTokenizer) -> list[Direction]:
    """Return T5's translation tasks, or the pair that a Marian model's tokenizer names."""
    if tokenizer.prefixes.tasks:
        return list(tokenizer.prefixes.tasks)
    settings = json.loads(dict(tokenizer.files).get("tokenizer_config.json", "{}"))
    source, target = settings.get("source_lang"), settings.get("target_lang")
    return [(source, target)] if source and target else []
