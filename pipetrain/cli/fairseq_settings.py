"""Turning the fairseq flags that have a counterpart here into keys."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipetrain.cli import fairseq_flags
from pipetrain.config import parse_value
from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema import KEYS, ModelConfig, OptimizationConfig, Tag, fields_with
from pipetrain.schema.rules import unused_keys

log = logging.getLogger(__name__)

Flags = Mapping[str, str | None]  # as typed; None for a switch

# Each flag has the key that it sets, and that key's value if the flag is a switch.
EQUIVALENTS: dict[str, tuple[str, Any]] = {
    "--amp": ("common.fp16", True),
    "--amp-init-scale": ("common.fp16_init_scale", None),
    "--amp-scale-window": ("common.fp16_scale_window", None),
    "--memory-efficient-fp16": ("common.fp16", True),
    "--memory-efficient-bf16": ("common.bf16", True),
    "--checkpoint-activations": ("pipeline.checkpoint", "always"),
    "--offload-activations": ("pipeline.checkpoint", "always"),
    "--continue-once": ("checkpoint.restore_file", None),
    "--eval-tokenized-bleu": ("generation.sacrebleu_tokenizer", "none"),
    "--unnormalized": ("generation.lenpen", 0),
}

_EMA_SWITCHES = ("optimization.store_ema", "generation.use_ema")

# Flags that a run can do without, and what happens instead.
_NOT_IMPLEMENTED = {
    "--report-accuracy": "the log has no accuracy",
    "--amp-batch-retries": "a batch that overflows is skipped",
    **dict.fromkeys(
        ("--aim-repo", "--aim-run-hash", "--azureml-logging"),
        "metrics go to metrics.jsonl and TensorBoard",
    ),
}


@dataclass
class FlagValues:
    """The keys that flags have set."""

    values: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)  # The flag that set each key.
    idle: list[str] = field(default_factory=list)  # Flags that make no difference.

    def add(self, name: str, value: Any, flag: str) -> None:
        """Set the key `name` for `flag`, unless another flag has given the key another value."""
        value = parse_value(KEYS[name], value, flag)
        if self.values.setdefault(name, value) != value:
            raise UserError(
                f"{flag} makes {name} {value}, but {self.flags[name]} makes it "
                f"{self.values[name]}. Keep one."
            )
        self.flags.setdefault(name, flag)


def translate_flags(flags: Flags, settings: FlagValues) -> None:
    """Add to `settings` what fairseq's flags mean."""
    settings.idle += [flag for flag in flags if flag in fairseq_flags.IDLE]
    for flag in filter(_NOT_IMPLEMENTED.get, flags):
        log.warning(f"fairseq's {flag} is not implemented: {_NOT_IMPLEMENTED[flag]}")
    if settings.values.get("checkpoint.restore_file") == "checkpoint_last.pt":
        # fairseq's default, which stands for the last checkpoint in --save-dir.
        del settings.values["checkpoint.restore_file"]
        settings.idle.append("--restore-file")
    for flag, (name, constant) in EQUIVALENTS.items():
        if flag in flags:
            settings.add(name, flags[flag] if constant is None else constant, flag)
    if "--no-progress-bar" in flags and "common.log_format" not in settings.values:
        settings.add("common.log_format", "simple", "--no-progress-bar")
    if flags.get("--heartbeat-timeout", "-1") != "-1":
        settings.add("pipeline.timeout", flags["--heartbeat-timeout"], "--heartbeat-timeout")
    if flags.get("--criterion") == "cross_entropy":
        settings.add("optimization.label_smoothing", 0, "--criterion cross_entropy")
    if (criterion := flags.get("--criterion")) and not criterion.endswith("_with_rdrop"):
        settings.add("optimization.rdrop_alpha", 0, f"--criterion {criterion}")
    if "--ema-seed-model" in flags and any(map(settings.values.get, _EMA_SWITCHES)):
        raise UserError(
            "fairseq's --ema-seed-model is not implemented: the average starts from the run's own "
            "weights. Leave it out."
        )
    if flags.get("--scoring") == "bleu":
        settings.add("generation.sacrebleu_tokenizer", "none", "--scoring bleu")
    _translate_bleu_arguments(flags, settings)
    _join_halves(flags, settings, "balance")
    _join_halves(flags, settings, "devices")
    _translate_world_size(flags, settings)


def check_output_width(flags: Flags, model: ModelConfig) -> None:
    """Refuse a --decoder-output-dim that differs from the decoder's width."""
    width = flags.get("--decoder-output-dim")
    if width not in (None, str(model.decoder_embed_dim)):
        raise UserError(
            f"fairseq's --decoder-output-dim {width} is not implemented, only the decoder's own "
            f"width, {model.decoder_embed_dim}. Leave it out."
        )


def warn_of_unused(
    optimization: OptimizationConfig, settings: FlagValues, given: Collection[str]
) -> None:
    """Warn of given keys that the chosen optimiser or schedule does not read.

    A run's config.yaml has every key, so a default counts only if it was typed as a flag.
    """
    for reason, keys in unused_keys(optimization).items():
        flags = [
            key.flags[0]
            for key in sorted(keys, key=lambda key: key.name)
            if key.name in settings.values
            or (
                key.name in given
                and (getattr(optimization, key.field) or None) != (key.default or None)
            )
        ]
        if flags:
            log.warning(f"with {reason}, these have no effect: {' '.join(flags)}")


def _json_object(flags: Flags, flag: str, example: str) -> dict[str, Any]:
    """Parse a flag's value as a JSON object, which is empty if the flag is absent."""
    text = flags.get(flag) or "{}"
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{flag} is {text}, but must be a JSON object, quoted like '{example}'.")
    return content


def _translate_bleu_arguments(flags: Flags, settings: FlagValues) -> None:
    """Turn --eval-bleu-args into generation keys, and check --eval-bleu-detok-args."""
    search_fields = fields_with(Tag.SEARCH)
    for name, value in _json_object(flags, "--eval-bleu-args", '{"beam": 5}').items():
        flag = "--" + name.replace("_", "-")
        if name in search_fields:
            settings.add(f"generation.{name}", value, f"{name} in --eval-bleu-args")
        elif name in (*fields_with(Tag.SAMPLING), "nbest"):
            if value not in (None, KEYS[f"generation.{name}"].default):
                raise UserError(
                    f"{name} in --eval-bleu-args is not implemented: validation takes the best "
                    f"hypothesis of a beam search. Give {flag} to translate or generate."
                )
        elif flag in fairseq_flags.ONE_WAY or flag in fairseq_flags.REFUSED:
            if value not in (False, None) or flag in fairseq_flags.ONE_WAY:
                fairseq_flags.check_supported(flag, str(value))
        else:
            raise UserError(
                f"--eval-bleu-args has {name}, but takes {', '.join(search_fields)}."
                + did_you_mean(name, search_fields)
            )
    detok = _json_object(flags, "--eval-bleu-detok-args", '{"target_lang": "de"}')
    for name, value in detok.items():
        if name not in ("source_lang", "target_lang") and value:
            raise UserError(f"{name} in --eval-bleu-detok-args is not implemented. Leave it out.")
    if detok:  # The detokeniser always follows the target language.
        settings.idle.append("--eval-bleu-detok-args")


def _join_halves(flags: Flags, settings: FlagValues, field_name: str) -> None:
    """Join fairseq's encoder and decoder lists into one --pipeline-balance or -devices."""
    name = f"pipeline.{field_name}"
    halves = [f"--pipeline-{side}-{field_name}" for side in ("encoder", "decoder")]
    given = [flag for flag in halves if flag in flags]
    if name in settings.values or not given:
        settings.idle += given
        return
    if len(given) == 1:
        raise UserError(
            f"{' and '.join(halves)} go together. Give both, or --pipeline-{field_name}."
        )
    joined = []
    for flag in halves:
        half = parse_value(KEYS[name], flags[flag], flag)
        if not isinstance(half, list):
            raise UserError(f"{flag} must be a list. Did you mean --pipeline-{field_name} {half}?")
        joined += half
    settings.add(name, joined, halves[0])


def _translate_world_size(flags: Flags, settings: FlagValues) -> None:
    """Turn --distributed-world-size into a number of replicas."""
    flag = "--distributed-world-size"
    if flag not in flags:
        return
    size = parse_value(KEYS["pipeline.data_parallel"], flags[flag], flag)
    # Pipelined, fairseq counts devices; but processes with --distributed-no-spawn.
    if size > 1 and "--pipeline-model-parallel" in flags and "--distributed-no-spawn" not in flags:
        devices = len(set(settings.values.get("pipeline.devices") or []))
        if not devices or size % devices:
            raise UserError(
                f"with --pipeline-model-parallel, {flag} {size} counts devices and must be a "
                f"multiple of the {devices} in --pipeline-devices. --data-parallel N asks for "
                "N replicas directly."
            )
        size //= devices
    settings.add("pipeline.data_parallel", size, flag)
