"""A model's languages, shape and origin, from its settings and its checkpoint's header."""

import json

from pipetrain.checkpoints.compatibility import vocabulary_sizes
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.models.families import family_of
from pipetrain.run_report.subjects import Subject
from pipetrain.schema import ModelConfig
from pipetrain.schema.paths import is_hidden
from pipetrain.system.home import expand_home


def directions(subject: Subject) -> list[Direction]:
    """Return the pairs of languages that the model has learned, as far as it records them."""
    data = subject.config.data
    tokenizer = subject.model.tokenizer if subject.model else None
    if subject.is_huggingface and isinstance(tokenizer, PretrainedTokenizer):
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


def count_parameters(subject: Subject) -> int | None:
    """Return the number of weights, with adapters, and with a tied weight counted once."""
    if not subject.model:
        return None
    specs, model = subject.model.weights.specs, subject.config.model
    if subject.outline_vocabulary:
        specs = family_of(model)(model, subject.outline_vocabulary).outline()
    # New rows are trained as copies of rows that their table has too.
    return sum(spec.size for name, spec in specs.items() if ".new_rows." not in name)


def count_tokens(subject: Subject) -> tuple[int, int] | None:
    """Return the sizes of the two sides' vocabularies."""
    if not subject.model:
        return None
    if not subject.model.tokenizer:
        return vocabulary_sizes(subject.model)
    vocabulary = subject.outline_vocabulary or subject.model.tokenizer.vocabulary
    return vocabulary.source.size, vocabulary.target.size


def describe_origin(subject: Subject) -> str:
    """Say which tool made the model, and from what."""
    if subject.is_huggingface:
        has_adapter = (expand_home(subject.name) / "adapter_config.json").is_file()
        return "PEFT adapter, merged into its base" if has_adapter else "Hugging Face model"
    if subject.is_fairseq:
        return "fairseq checkpoint"
    config = subject.config
    progress = subject.model.progress if subject.model else None
    base = progress.base[0] if progress and progress.base else config.checkpoint.finetune_from_model
    steps = []
    if base:
        steps.append(f"fine-tuned from {_model_name(base)}")
    elif config.checkpoint.restore_file:
        steps.append(f"continued from {_model_name(config.checkpoint.restore_file)}")
    elif not (subject.model and subject.model.is_from_fairseq):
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
    direction = settings.get("source_lang"), settings.get("target_lang")
    return [direction] if all(direction) else []
